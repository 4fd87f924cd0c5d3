"""`repertory sweep`: many runs of one config, over seeds and settings."""
