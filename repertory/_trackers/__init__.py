"""Moved to repertory._launch.trackers."""
