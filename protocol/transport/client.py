"""The replay server's instructions as methods that never wait for a reply."""

from collections import Counter, deque
from collections.abc import Mapping

import numpy as np

from protocol.messages import (
    Added,
    AddExperience,
    AddTrajectoryResult,
    Episode,
    Sampled,
    ServerStatus,
    Status,
    UpdateExperience,
)
from protocol.tables import Batch, Chunks
from protocol.transport.channel import Channel, Ticket
from protocol.transport.packing import Array, Column, Packed, unpack
from protocol.transport.wire import Message


def ignore(reply: Message) -> None:
    """An `on_reply` for a request whose reply matters only if it is a refusal."""


class ReplayClient:
    """Sends chunks, updates and results, and tracks the credit that each table's rate limiter gives writers."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.newest_weights = 0  # the server's weights version, as last heard
        self._credit: dict[str, int] = {}
        self._adds: deque[tuple[Ticket, str, int]] = deque()  # chunks in flight, with their table and item count
        self._last_status: Ticket | None = None
        self._last_update: Ticket | None = None
        self._last_results: Ticket | None = None

    def poll(self, wait: float = 0.0) -> None:
        """Take the replies that have arrived, waiting up to `wait` seconds, and raise a refusal among them."""
        self.channel.poll(wait)
        self.channel.check()

    def add(self, table: str, chunks: Chunks, steps: int | None = None) -> None:
        ticket = self.channel.send(AddExperience(table, steps), chunks.arrays(), self._on_added)
        self._forget_acknowledged()
        self._adds.append((ticket, table, chunks.items))

    def _on_added(self, reply: Message) -> None:
        self._credit = reply.body(Added).credit
        self.newest_weights = reply.header.weights_version

    def _forget_acknowledged(self) -> None:
        while self._adds and self._adds[0][0].reply is not None:
            self._adds.popleft()

    @property
    def unacknowledged(self) -> int:
        """The number of ADD_EXPERIENCE messages in flight."""
        self._forget_acknowledged()
        return len(self._adds)

    @property
    def knows_credit(self) -> bool:
        return bool(self._credit)

    def without_credit(self) -> list[str]:
        """The tables whose credit is used up, counting the items that are still in flight to them."""
        in_flight: Counter[str] = Counter()
        if self.unacknowledged:
            for _, table, items in self._adds:
                in_flight[table] += items
        return [table for table, credit in self._credit.items() if credit <= in_flight[table]]

    def refresh(self) -> Ticket:
        """Ask for the credits and the newest weights version, unless that question is already out."""
        if self._last_status is None or self._last_status.reply is not None:
            self._last_status = self.channel.send(Status(brief=True), on_reply=self._on_status)
        return self._last_status

    def _on_status(self, reply: Message) -> None:
        self.note(reply.body(ServerStatus))

    def note(self, status: ServerStatus) -> None:
        """Take the credits from a fresh status. Until it has them, a writer does not hold back."""
        self._credit = {name: table.credit for name, table in status.tables.items()}
        self.newest_weights = status.weights_version

    def add_results(self, episodes: list[Episode], task: str = "") -> None:
        self._last_results = self.channel.send(AddTrajectoryResult(episodes, task), on_reply=ignore)

    def update(self, table: str, ids: Array, priority: Array | None, columns: Mapping[str, Array]) -> None:
        self._last_update = self.channel.send(UpdateExperience(table), update_arrays(ids, priority, columns), ignore)

    def flush(self, patience: float | None = None) -> None:
        """Wait until every chunk, update and result is acknowledged. The server answers each kind in order."""
        last = [ticket for ticket in (self._last_update, self._last_results) if ticket]
        self.channel.wait(lambda: not self.unacknowledged and all(ticket.answered() for ticket in last), patience)
        self.channel.check()


def update_arrays(ids: Array, priority: Array | None, columns: Mapping[str, Array]) -> dict[str, Column]:
    """The arrays of an UPDATE_EXPERIENCE message. ids, priority: [count]. Each column: [count, ...]."""
    arrays: dict[str, Column] = {"ids": ids, **{f"row/{name}": column for name, column in columns.items()}}
    if priority is not None:
        arrays["priority"] = priority
    return arrays


def read_batch(reply: Message) -> Batch[Array]:
    """The reply to SAMPLE, as arrays that the caller owns."""
    groups: dict[str, dict[str, Array]] = {"data": {}, "mask": {}, "": {}}
    for name, column in reply.arrays.items():
        group, field = name.split("/", 1) if "/" in name else ("", name)
        groups[group][field] = unpack(column) if isinstance(column, Packed) else np.array(column)
    ungrouped = groups[""]
    body = reply.body(Sampled)
    return Batch(
        data=groups["data"],
        mask=groups["mask"],
        probability=ungrouped["probability"],
        ids=ungrouped["ids"],
        table_size=body.size,
        sweep_end=body.sweep_end,
        lengths=ungrouped.get("lengths"),
        least_probability=body.least_probability,
    )
