"""Moved to `learner.publisher`."""

from learner.publisher import EvaluationMarks

__all__ = ["EvaluationMarks"]
