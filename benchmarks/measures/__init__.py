"""The ways to score a run. A measure takes the run's folder and its row's arguments, and yields figures."""
