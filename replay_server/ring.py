"""Columns in a ring, addressed by ids that only rise."""

from bisect import bisect_left
from collections.abc import Mapping

import numpy as np

from protocol.transport.packing import Array


class Ring:
    """Holds the ids from `first` up to `stop`. Raise `first` to evict."""

    def __init__(self, first: int = 0) -> None:
        self.first = self.stop = first
        self.columns: dict[str, Array] = {}
        self._base = first  # the id in slot 0, modulo the size
        self._size = 0

    def __len__(self) -> int:
        return self.stop - self.first

    def slots(self, ids: Array) -> Array:
        return np.asarray((ids - self._base) % self._size)

    def take(self, name: str, ids: Array) -> Array:
        return self.columns[name].take(self.slots(ids), axis=0)

    def put(self, name: str, ids: Array, values: Array) -> None:
        self.columns[name][self.slots(ids)] = values

    def at(self, name: str, id_: int) -> int:
        return int(self.columns[name][(id_ - self._base) % self._size])

    def search(self, name: str, value: int) -> int:
        """The first id at which a rising column reaches `value`, or `stop`."""
        return self.first + bisect_left(range(self.first, self.stop), value, key=lambda id_: self.at(name, id_))

    def live(self, name: str) -> Array:
        """A copy of the column, oldest first."""
        return np.concatenate(self._spans(self.columns[name], self.first, len(self)))

    def append(self, columns: Mapping[str, Array], fill: float) -> None:
        """`fill`, how full the table will be, keeps the ring from growing far past what it will need."""
        count = len(next(iter(columns.values())))
        if len(self) + count > self._size:
            self._grow(columns, int((len(self) + count) * min(2.0, 1.05 / min(fill, 1.0))) + 1)
        for name, values in columns.items():
            head, tail = self._spans(self.columns[name], self.stop, count)
            head[:], tail[:] = values[: len(head)], values[len(head) :]
        self.stop += count

    def _spans(self, column: Array, first: int, count: int) -> tuple[Array, Array]:
        start = (first - self._base) % self._size
        head = column[start : start + count]
        return head, column[: count - len(head)]

    def _grow(self, like: Mapping[str, Array], size: int) -> None:
        for name, values in like.items():
            column = np.empty((size, *values.shape[1:]), values.dtype)
            if len(self):
                np.concatenate(self._spans(self.columns[name], self.first, len(self)), out=column[: len(self)])
            self.columns[name] = column
        self._base, self._size = self.first, size
