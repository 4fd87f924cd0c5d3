"""Moved to repertory._launch.trackers.processes."""

from repertory._launch.trackers.processes import tracking

__all__ = ["tracking"]
