"""The selector of `order = "queue"`: first in, first out, each item once. An item leaves only when it was read."""

from collections.abc import Hashable

import numpy as np
from msgspec import Struct

from protocol.tables import TableSpec
from protocol.transport.packing import Array
from replay_server.ring import Ring
from replay_server.selectors import Draw, UniformSelector


class QueueState(Struct):
    """Which stored items are unread: those from `next` on, and the older ones in `unread`."""

    next: int
    unread: list[int]


class QueueSelector(UniformSelector):
    """Draws the oldest unread items, and tracks those on loan.

    An item is on loan from the time its reply is sent until the sampler keeps it or gives it back. Meanwhile it is not
    drawn again, but stays stored, so a sampler that dies loses nothing. A loan that is left open for too long is
    written off: its items are evicted, and are lost if it is then given back.
    """

    def __init__(self, spec: TableSpec, items: Ring, random: np.random.Generator) -> None:
        super().__init__(spec, items, random)
        self.next = items.first  # the oldest item that was never drawn
        self._returned = np.zeros(0, np.int64)  # items that were given back: sorted, and all below `next`
        self._loans: dict[Hashable, Array] = {}
        self._written_off: dict[Hashable, int] = {}  # the sizes of loans whose items are no longer stored

    def __len__(self) -> int:
        return len(self._returned) + self._items.stop - self.next

    def oldest(self, count: int) -> Array:
        """The numbers of the oldest unread items: [count]."""
        returned = self._returned[:count]
        return np.concatenate([returned, self.next + np.arange(count - len(returned))])

    def count_before(self, item: int) -> int:
        """How many unread items are older than this one."""
        return int(self._returned.searchsorted(item)) + max(0, item - self.next)

    def draw(self, count: int) -> Draw:
        return Draw(self.oldest(count), np.ones(count))

    def take(self, count: int) -> None:
        """Remove the oldest `count` items from the unread ones."""
        self.next += max(0, count - len(self._returned))
        self._returned = self._returned[count:]

    def lend(self, loan: Hashable, items: Array) -> None:
        """Keep these taken items stored, under the key `loan`."""
        if len(items):  # a shard may have no part in a rank's slice
            self._loans[loan] = items

    def keep(self, loan: Hashable) -> None:
        """Close a loan whose items the sampler has read."""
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
        """The oldest item that is unread or on loan. Every older one may be evicted."""
        return int(min([self.next, *self._returned[:1], *(items[0] for items in self._loans.values())]))

    def state(self) -> QueueState:
        """The state for a snapshot. A restart ends every connection, so items on loan are saved as unread."""
        return QueueState(self.next, np.sort(np.concatenate([self._returned, *self._loans.values()])).tolist())

    def resume(self, state: QueueState | None) -> None:
        self.next = self._items.first
        if state:
            self.next = max(self.next, min(state.next, self._items.stop))  # a torn tail may have taken items
            self._returned = np.array([item for item in state.unread if item < self.next], np.int64)
