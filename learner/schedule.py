"""Moved to `learner.loop`."""

from learner.loop import ScheduleClock

__all__ = ["ScheduleClock"]
