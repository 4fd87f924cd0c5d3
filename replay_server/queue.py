"""The `queue` order: each item once, oldest first. An item leaves only when a sampler has taken it."""

from collections.abc import Hashable

import numpy as np
from msgspec import Struct

from protocol.tables import TableSpec
from protocol.transport.packing import Array
from replay_server.ring import Ring
from replay_server.selectors import Draw, Uniform


class QueueState(Struct):
    """Which stored items are unread: those from `next` on, and the older ones in `unread`."""

    next: int
    unread: list[int]


class Queue(Uniform):
    """A drawn item may be on loan: it is not drawn again, but stays stored until its sampler keeps or returns it."""

    def __init__(self, spec: TableSpec, items: Ring, random: np.random.Generator) -> None:
        super().__init__(spec, items, random)
        self.next = items.first  # the oldest item that was never drawn
        self._returned = np.zeros(0, np.int64)  # sorted, and all below `next`
        self._loans: dict[Hashable, Array] = {}
        self._written_off: dict[Hashable, int] = {}  # the sizes of loans whose items are no longer stored

    def __len__(self) -> int:
        return len(self._returned) + self._items.stop - self.next

    def oldest(self, count: int) -> Array:
        returned = self._returned[:count]
        return np.concatenate([returned, self.next + np.arange(count - len(returned))])

    def count_before(self, item: int) -> int:
        """How many unread items are older than this one."""
        return int(self._returned.searchsorted(item)) + max(0, item - self.next)

    def draw(self, count: int) -> Draw:
        return Draw(self.oldest(count), np.ones(count))

    def take(self, count: int) -> None:
        self.next += max(0, count - len(self._returned))
        self._returned = self._returned[count:]

    def lend(self, loan: Hashable, items: Array) -> None:
        """Keep these taken items stored, under the name `loan`."""
        self._loans[loan] = items

    def keep(self, loan: Hashable) -> None:
        self._loans.pop(loan, None)
        self._written_off.pop(loan, None)

    def give_back(self, loan: Hashable) -> tuple[int, int]:
        """Returns how many of the loan's items are unread again, and how many are lost because it was written off."""
        if loan not in self._loans:
            return 0, self._written_off.pop(loan, 0)
        items = self._loans.pop(loan)
        self._returned = np.sort(np.concatenate([self._returned, items]))
        return len(items), 0

    def write_off_before(self, item: int) -> None:
        """Stop storing the loans that begin before this item."""
        for loan in [loan for loan, items in self._loans.items() if items[0] < item]:
            self._written_off[loan] = len(self._loans.pop(loan))

    @property
    def first_needed(self) -> int:
        """Every older item may be evicted."""
        return int(min([self.next, *self._returned[:1], *(items[0] for items in self._loans.values())]))

    def state(self) -> QueueState:
        """A restart ends every connection, so items on loan are saved as unread."""
        return QueueState(self.next, np.sort(np.concatenate([self._returned, *self._loans.values()])).tolist())

    def resume(self, state: QueueState | None) -> None:
        self.next = self._items.first
        if state:
            self.next = max(self.next, min(state.next, self._items.stop))  # a torn tail may have taken items
            self._returned = np.array([item for item in state.unread if item < self.next], np.int64)
