"""Whole chunks, as many as fit a budget of rows."""

from collections.abc import Callable
from functools import partial

import numpy as np

from protocol.messages import MAX_WORLD, Sequences
from protocol.transport.packing import Array
from replay_server.ring import Ring
from replay_server.sweep import live_places

MAX_WORLDS = 16


def own_chunks(chunks: Ring, part: Sequences) -> range:
    """Chunks are dealt to the ranks in turn, so ranks need not wait for each other."""
    return range(chunks.first + (part.rank - chunks.first) % part.world, chunks.stop, part.world)


def fitting(chunks: Ring, ids: Array, budget: int) -> int:
    """How many of these chunks, from the first on, fit. At least one."""
    rows = np.cumsum(chunks.take("row_stop", ids) - chunks.take("row_start", ids))
    return max(1, int(np.searchsorted(rows, budget, "right")))


class SequencePasses:
    """A shuffled pass for each rank. It fixes its chunks at its start, and skips those evicted since."""

    def __init__(self, chunks: Ring, random: np.random.Generator) -> None:
        self._chunks, self._random = chunks, random
        self._left: dict[Sequences, Array] = {}

    def draw(self, part: Sequences, budget: int) -> tuple[Array, bool, Callable[[], None]]:
        """The chunks, whether they end the pass, and what moves the pass on once they are delivered."""
        left = self._left.get(part, np.zeros(0, np.int64))
        places = live_places(left, self._chunks, budget + 1)
        if not len(places):
            own = own_chunks(self._chunks, part)
            left = own.start + own.step * self._random.permutation(len(own))
            places = live_places(left, self._chunks, budget + 1)
        taken = places[: fitting(self._chunks, left[places], budget)]
        return left[taken], len(taken) == len(places), partial(self._keep, part, left[taken[-1] + 1 :])

    def _keep(self, part: Sequences, left: Array) -> None:
        # Each size of world holds a shuffle of the whole table, so only a few are remembered.
        self._left.pop(part, None)
        self._left[part] = left
        if len(self._left) > MAX_WORLD or sum(1 / one.world for one in self._left) > MAX_WORLDS:
            del self._left[next(iter(self._left))]
