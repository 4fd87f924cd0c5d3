"""Runs with several instances of their algorithm: one for each task, or one for each policy of several agents."""
