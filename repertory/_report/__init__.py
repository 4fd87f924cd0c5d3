"""`repertory list` and `repertory report`, which compare stored runs and run nothing of theirs."""
