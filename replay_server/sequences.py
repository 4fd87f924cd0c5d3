"""Sampling of sequences: whole chunks, as many as fit a budget of rows, in shuffled passes over the table."""

from collections.abc import Callable
from functools import partial

import numpy as np

from protocol.messages import MAX_WORLD, Sequences
from protocol.transport.packing import Array
from replay_server.ring import Ring
from replay_server.sweep import live_places

MAX_WORLDS = 16  # how many shuffles of the whole table are remembered at once


def own_chunks(chunks: Ring, part: Sequences) -> range:
    """The ids of one rank's chunks. Chunks are dealt to the ranks in turn, so ranks need not wait for each other."""
    return range(chunks.first + (part.rank - chunks.first) % part.world, chunks.stop, part.world)


def count_fitting(chunks: Ring, ids: Array, budget: int) -> int:
    """How many of these chunks, from the first on, fit in `budget` rows. At least one."""
    rows = np.cumsum(chunks.take("row_stop", ids) - chunks.take("row_start", ids))
    return max(1, int(np.searchsorted(rows, budget, "right")))


class SequencePasses:
    """A shuffled pass for each rank. A pass fixes its chunks at its start, and skips those evicted since."""

    def __init__(self, chunks: Ring, random: np.random.Generator) -> None:
        self._chunks = chunks
        self._random = random
        self._remaining: dict[Sequences, Array] = {}  # the chunks that each rank's pass has yet to give

    def draw(self, part: Sequences, budget: int) -> tuple[Array, bool, Callable[[], None]]:
        """Returns the chunks' ids, whether they end the pass, and a function to call once they are delivered."""
        remaining = self._remaining.get(part, np.zeros(0, np.int64))
        places = live_places(remaining, self._chunks, budget + 1)
        if not len(places):
            own = own_chunks(self._chunks, part)
            remaining = own.start + own.step * self._random.permutation(len(own))
            places = live_places(remaining, self._chunks, budget + 1)
        taken = places[: count_fitting(self._chunks, remaining[places], budget)]
        return remaining[taken], len(taken) == len(places), partial(self._advance, part, remaining[taken[-1] + 1 :])

    def _advance(self, part: Sequences, remaining: Array) -> None:
        # The ranks of each world size together hold a shuffle of the whole table, so the least recent are forgotten.
        self._remaining.pop(part, None)
        self._remaining[part] = remaining
        if len(self._remaining) > MAX_WORLD or sum(1 / one.world for one in self._remaining) > MAX_WORLDS:
            del self._remaining[next(iter(self._remaining))]
