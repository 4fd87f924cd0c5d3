"""Trackers, which copy a run's metrics to a service. Each has a process of its own, so none can harm the run."""
