"""Shuffled passes without replacement, like epochs over a data set.

They go over items for `order = "sweep"`, and over whole chunks, as many as fit a budget of rows, for sequences.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec import Struct

from protocol.messages import MAX_WORLD, Sequences
from protocol.tables import TableSpec
from protocol.transport.packing import Array
from replay_server.ring import Ring
from replay_server.selectors import Draw, UniformSelector

MAX_WORLDS = 16  # how many shuffles of the whole table are remembered at once


class Pass(Struct):
    """The progress of one pass. After a restart its shuffled order is computed again from the seed."""

    first: int  # the table held the items from `first` up to `stop` when the pass began
    stop: int
    seed: int
    done: int = 0  # how many places of the shuffled order have been delivered or skipped


class SweepSelector(UniformSelector):
    """A pass fixes its items at its start, and skips those evicted since. Its last batch may be short."""

    def __init__(self, spec: TableSpec, items: Ring, random: np.random.Generator) -> None:
        super().__init__(spec, items, random)
        self.current: Pass | None = None
        self._order = np.zeros(0, np.int64)
        self._next_place = 0

    def resume(self, current: Pass) -> None:
        self.current = current
        self._order = current.first + np.random.default_rng(current.seed).permutation(current.stop - current.first)

    def draw(self, count: int) -> Draw:
        # One more than is wanted, to know whether the pass goes on.
        places = self._live_places(count + 1)
        if not len(places):
            self.resume(Pass(self._items.first, self._items.stop, int(self._random.integers(2**62))))
            places = self._live_places(count + 1)
        ends = len(places) <= count
        self._next_place = len(self._order) if ends else int(places[count])
        ids = self._order[places[:count]]
        return Draw(ids, np.full(len(ids), 1 / len(self._order)), ends)

    def delivered(self) -> None:
        assert self.current is not None
        self.current.done = self._next_place

    def _live_places(self, count: int) -> Array:
        done = self.current.done if self.current else 0
        return done + live_places(self._order[done:], self._items, count)


def live_places(order: Array, ring: Ring, count: int) -> Array:
    """The first `count` places of `order` whose ids the ring still holds."""
    span = count
    while True:
        ahead = order[:span]
        live = np.flatnonzero((ahead >= ring.first) & (ahead < ring.stop))
        if len(live) >= count or len(ahead) < span:
            return live[:count]
        span *= 2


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
