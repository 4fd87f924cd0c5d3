"""Which items a table gives next."""

from typing import NamedTuple

import numpy as np

from protocol.tables import TableSpec
from protocol.transport.packing import Array
from replay_server.ring import Ring
from replay_server.sum_tree import SumTree


class Draw(NamedTuple):
    ids: Array
    probability: Array
    sweep_end: bool = False


class Uniform:
    def __init__(self, spec: TableSpec, items: Ring, random: np.random.Generator) -> None:
        self._spec, self._items, self._random = spec, items, random

    def draw(self, count: int) -> Draw:
        """Drawing uses nothing up."""
        items = self._items
        return Draw(self._random.integers(items.first, items.stop, count), np.full(count, 1 / len(items)))

    def delivered(self) -> None:
        """The last draw has reached its sampler."""

    def reprioritize(self, ids: Array) -> None:
        """These items are new, or their priority is."""

    def forget(self, first: int, stop: int) -> None:
        """These items were evicted."""


class Prioritized(Uniform):
    # Keeps a table whose priorities are all zero drawable, uniformly.
    FLOOR = 1e-30

    def __init__(self, spec: TableSpec, items: Ring, random: np.random.Generator) -> None:
        super().__init__(spec, items, random)
        self._tree = SumTree(spec.capacity)

    def draw(self, count: int) -> Draw:
        leaves, first = self._tree.find(self._random.random(count)), self._items.first
        return Draw(first + (leaves - first) % self._spec.capacity, self._tree.get(leaves) / self._tree.total)

    def reprioritize(self, ids: Array) -> None:
        weights = self._items.take("priority", ids).astype(np.float64) ** self._spec.priority_exponent
        self._tree.set(ids % self._spec.capacity, np.maximum(weights, self.FLOOR))

    def forget(self, first: int, stop: int) -> None:
        self._tree.set(np.arange(first, stop) % self._spec.capacity, np.zeros(stop - first))
