"""Spreads out the episodes of a simulator's copies, which would otherwise all be at the same step in every batch."""

import numpy as np

from protocol.transport.packing import Array

MIN_COPIES = 16
MIN_STEPS = 32  # a batch spans most of a shorter episode anyway


class Stagger:
    """Chooses copies whose episodes are truncated early, once, at steps that are spread evenly over an episode.

    An episode's length is the declared time limit. Without one, it is learned when most copies end in the same step.
    """

    def __init__(self, count: int, limit: int | None) -> None:
        self._lengths = np.zeros(count, np.int64)
        self._steps_left = np.zeros(count, np.int64)  # until each copy is cut, or 0 if it will not be
        self._spread(limit or 0)

    def _spread(self, length: int) -> None:
        count = len(self._lengths)
        if count >= MIN_COPIES and length >= MIN_STEPS:
            self._steps_left = np.arange(count) * length // count

    def take_over(self) -> Array:
        """[copies]: the steps until each planned cut, or 0, for a simulator that makes the cuts itself."""
        planned, self._steps_left = self._steps_left, np.zeros_like(self._steps_left)
        return planned

    def cut(self, playing: Array, ended: Array) -> Array:
        """[copies]: True for those to truncate after this step. `playing` is False where the step only reset a copy."""
        self._lengths += playing
        cut = playing & ~ended & (self._steps_left == 1)
        self._steps_left = np.where(ended, 0, np.maximum(self._steps_left - playing, 0))
        if 2 * ended.sum() > len(ended):
            self._spread(int(np.median(self._lengths[ended])))
        self._lengths[ended | cut] = 0
        return np.asarray(cut)
