"""A growable ring buffer of named columns. Entries are addressed by ids that only rise, and not by their slots."""

from bisect import bisect_left
from collections.abc import Mapping

import numpy as np

from protocol.transport.packing import Array


class Ring:
    """Holds the entries with ids from `first` up to, but not including, `stop`. Raise `first` to evict."""

    def __init__(self, first: int = 0) -> None:
        self.first = self.stop = first
        self.columns: dict[str, Array] = {}
        self._base = first  # the id in slot 0, modulo the size
        self._size = 0

    def __len__(self) -> int:
        return self.stop - self.first

    def slots(self, ids: Array) -> Array:
        """Where in each column these ids are stored."""
        return np.asarray((ids - self._base) % self._size)

    def take(self, name: str, ids: Array) -> Array:
        return self.columns[name].take(self.slots(ids), axis=0)

    def put(self, name: str, ids: Array, values: Array) -> None:
        self.columns[name][self.slots(ids)] = values

    def at(self, name: str, id_: int) -> int:
        return int(self.columns[name][(id_ - self._base) % self._size])

    def search(self, name: str, value: int) -> int:
        """Binary search: the first id at which an ascending column is at least `value`, or else `stop`."""
        return self.first + bisect_left(range(self.first, self.stop), value, key=lambda id_: self.at(name, id_))

    def live(self, name: str) -> Array:
        """A copy of the column, oldest first."""
        return np.concatenate(self._spans(self.columns[name], self.first, len(self)))

    def append(self, columns: Mapping[str, Array], fill: float) -> None:
        """Append entries, each column [count, ...], and grow if they do not fit.

        `fill` is the fraction of the table's limit that will then be used. The ring doubles while that is small, and
        otherwise grows to 5% above what a full table needs.
        """
        count = len(next(iter(columns.values())))
        if len(self) + count > self._size:
            growth = min(2.0, 1.05 / min(fill, 1.0))
            self._grow(columns, int((len(self) + count) * growth) + 1)
        for name, values in columns.items():
            head, tail = self._spans(self.columns[name], self.stop, count)
            head[:], tail[:] = values[: len(head)], values[len(head) :]
        self.stop += count

    def _spans(self, column: Array, first: int, count: int) -> tuple[Array, Array]:
        """Views of `count` entries from id `first` on: those before the ring wraps, and those after."""
        start = (first - self._base) % self._size
        head = column[start : start + count]
        return head, column[: count - len(head)]

    def _grow(self, like: Mapping[str, Array], size: int) -> None:
        for name, values in like.items():
            column = np.empty((size, *values.shape[1:]), values.dtype)
            if len(self):
                np.concatenate(self._spans(self.columns[name], self.first, len(self)), out=column[: len(self)])
            self.columns[name] = column
        self._base = self.first
        self._size = size
