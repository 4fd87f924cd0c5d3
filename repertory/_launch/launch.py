"""Moved to repertory._launch.prepare."""

from repertory._launch.prepare import check_runnable, check_unused, claim, prepare_new, record_launch

__all__ = ["check_runnable", "check_unused", "claim", "prepare_new", "record_launch"]
