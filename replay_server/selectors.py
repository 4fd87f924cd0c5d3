"""Selectors choose which items a table gives next, as in Reverb. A table's `order` names its selector.

Uniform and prioritized sampling are here. The other two are in `queue.py` and `sweep.py`.
"""

from typing import NamedTuple

import numpy as np

from protocol.tables import TableSpec
from protocol.transport.packing import Array
from replay_server.ring import Ring


class Draw(NamedTuple):
    ids: Array  # [count], item numbers
    probability: Array  # [count], each item's chance in one draw
    sweep_end: bool = False  # this draw finishes a pass over the table


class UniformSelector:
    """Uniform sampling with replacement. It is also the base class, whose hooks the other selectors fill in."""

    def __init__(self, spec: TableSpec, items: Ring, random: np.random.Generator) -> None:
        self._spec = spec
        self._items = items
        self._random = random

    @property
    def mass(self) -> float:
        """The sum of the items' weights in a draw."""
        return len(self._items)

    def draw(self, count: int) -> Draw:
        """Choose `count` items. It uses nothing up, since the reply may never reach its sampler."""
        items = self._items
        return Draw(self._random.integers(items.first, items.stop, count), np.full(count, 1 / len(items)))

    def delivered(self) -> None:
        """Called when the last draw has been sent to its sampler."""

    def reprioritize(self, ids: Array) -> None:
        """Called with items that are new, or have a new priority."""

    def forget(self, first: int, stop: int) -> None:
        """Called when the items from `first` up to `stop` have been evicted."""


class PrioritizedSelector(UniformSelector):
    """Prioritized replay (Schaul et al., 2016): P(item) is proportional to priority ** priority_exponent.

    An item's leaf in the sum tree is its number modulo the capacity.
    """

    # The least weight of a stored item, so that a table whose priorities are all zero is sampled uniformly.
    FLOOR = 1e-30

    def __init__(self, spec: TableSpec, items: Ring, random: np.random.Generator) -> None:
        from replay_server.sum_tree import SumTree  # numba is slow to import, and most tables do without it

        super().__init__(spec, items, random)
        self._tree = SumTree(spec.capacity)

    @property
    def mass(self) -> float:
        return self._tree.total

    def draw(self, count: int) -> Draw:
        leaves = self._tree.find(self._random.random(count))
        first = self._items.first
        return Draw(first + (leaves - first) % self._spec.capacity, self._tree.get(leaves) / self._tree.total)

    def reprioritize(self, ids: Array) -> None:
        weights = self._items.take("priority", ids).astype(np.float64) ** self._spec.priority_exponent
        self._tree.set(ids % self._spec.capacity, np.maximum(weights, self.FLOOR))

    def forget(self, first: int, stop: int) -> None:
        self._tree.set(np.arange(first, stop) % self._spec.capacity, np.zeros(stop - first))
