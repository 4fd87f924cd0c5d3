"""The selector of `order = "sweep"`: shuffled passes without replacement, like epochs over a data set."""

import numpy as np
from msgspec import Struct

from protocol.tables import TableSpec
from protocol.transport.packing import Array
from replay_server.ring import Ring
from replay_server.selectors import Draw, UniformSelector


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
