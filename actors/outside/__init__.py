"""Episodes whose loop an outside client runs: the inference server acts in them, records them and scores some."""
