"""`repertory.connect`: the replay server for programs with a training loop of their own."""

import math
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from protocol.access import Access
from protocol.channel import Channel, Ticket
from protocol.client import ReplayClient, read_batch, update_arrays
from protocol.errors import InputError, unknown
from protocol.link import SocketLink
from protocol.messages import (
    Act,
    Episode,
    Report,
    Sample,
    Sequences,
    ServerStatus,
    Status,
    Updated,
    UpdateExperience,
    WeightsInfo,
)
from protocol.meters import Heartbeat
from protocol.packing import Array, unpack
from protocol.tables import Batch, Chunks, Window
from protocol.task import Cut
from protocol.wire import MAX_OUTSTANDING
from repertory._writer import Writer

MAX_PREFETCH = MAX_OUTSTANDING // 4


def connect(path: str | os.PathLike[str], *, timeout: float = 30.0) -> "Replay":
    """Connect with a connection.json. A call raises TimeoutError once the server is silent for `timeout` s."""
    access = Access.read(Path(path).expanduser())
    return Replay(Channel(SocketLink(access.replay, access), timeout), access, timeout)


class Acted(NamedTuple):
    action: Array
    columns: dict[str, Array]
    weights_version: int


class Replay:
    """For one thread. It outlives a restart of the server."""

    def __init__(self, channel: Channel, access: Access, timeout: float) -> None:
        self._access, self._timeout = access, timeout
        self._service: Channel | None = None
        self._heartbeat = Heartbeat(channel, Report("actor", outside=True))
        self._channel, self._client = channel, ReplayClient(channel)
        self._writers: dict[Writer, None] = {}
        try:
            self._per_chunk = {
                name: {key for key, field in table.fields.items() if field.per_chunk}
                for name, table in self._status().tables.items()
            }
        except BaseException:
            channel.close()
            raise

    def add(
        self,
        table: str,
        data: Mapping[str, ArrayLike],
        priority: ArrayLike | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Send one chunk, whose first axis is rows, without waiting for its acknowledgement.

        It waits, up to `timeout` seconds, while the table's ratio or queue holds writers back.
        If the server refuses the chunk, the next call raises that.
        """
        self._check_table(table)
        rows = {name: np.asarray(column) for name, column in data.items()}
        per_chunk = {name: rows.pop(name)[None] for name in self._per_chunk[table] & rows.keys()}
        if not rows or any(column.ndim == 0 for column in rows.values()):
            raise InputError("a chunk needs fields, each with a first axis that counts its rows")
        count = len(next(iter(rows.values())))
        self._send(table, Chunks(rows, priority=_per_item(priority, count), per_chunk=per_chunk), timeout)

    def _check_table(self, table: str) -> None:
        if table not in self._per_chunk:
            raise unknown("table", table, self._per_chunk)

    def _send(self, table: str, chunks: Chunks, timeout: float | None = None) -> None:
        client, began, pause = self._client, time.monotonic(), 0.001
        client.poll()
        self._channel.wait(lambda: client.unacknowledged < MAX_OUTSTANDING // 2)
        while table in client.without_credit():
            self._channel.wait(client.refresh().answered)
            if table in client.without_credit():
                if timeout is not None and time.monotonic() > began + timeout:
                    raise TimeoutError(f"table {table!r} takes no more items until some are sampled")
                time.sleep(pause := min(2 * pause, 0.05))
                self._heartbeat.waited += pause
        client.add(table, chunks)

    def writer(self, table: str, *, length: int = 100, before: int = 0, after: int = 0, whole: bool = False) -> Writer:
        """Takes one step at a time. Windows may reach `before` rows back and `after` rows ahead.

        With `whole`, each episode is one chunk, of at most `length` steps.
        """
        if length < 1 or before < 0 or after < 0:
            raise InputError("length must be at least 1, and before and after at least 0")
        self._check_table(table)
        if self._per_chunk[table]:
            raise InputError(f"table {table!r} has per-chunk fields, so its chunks must be sent with `add`")
        tables = self._status().tables
        cut = Cut(min(length, tables[table].capacity), before, after, whole)
        return Writer(tables[table].fields, cut, lambda chunks: self._send(table, chunks), self._writers)

    def flush(self) -> None:
        """Send what the writers can, and return once all is acknowledged, and so journalled."""
        for writer in self._writers:
            writer.send_ready()
        self._client.flush()

    def sample(
        self,
        table: str,
        count: int,
        *,
        timeout: float | None = None,
        windows: Mapping[str, Window] | None = None,
        fields: Sequence[str] | None = None,
    ) -> Batch[Array]:
        """Waits while the gate or the ratio is closed. After `timeout` s, raises a TimeoutError that says which."""
        return self._sample(_request(table, count, timeout, windows, fields))

    def stream(
        self,
        table: str,
        count: int,
        *,
        prefetch: int = 8,
        timeout: float | None = None,
        windows: Mapping[str, Window] | None = None,
        fields: Sequence[str] | None = None,
    ) -> Iterator[Batch[Array]]:
        """Batches without end, as `sample` gives them, with `prefetch` of them asked for ahead."""
        if not 1 <= prefetch <= MAX_PREFETCH:
            raise InputError(f"prefetch must be from 1 to {MAX_PREFETCH}, not {prefetch}")
        return self._stream(_request(table, count, timeout, windows, fields), prefetch)

    def _stream(self, request: Sample, prefetch: int) -> Iterator[Batch[Array]]:
        channel, tickets = self._channel, deque[Ticket]()
        while True:
            while len(tickets) < prefetch:
                tickets.append(channel.send(request))
            channel.wait(tickets[0].answered, self._timeout + _parked(request))
            channel.check()
            yield read_batch(tickets.popleft().result())

    def sample_sequences(
        self,
        table: str,
        rows: int,
        *,
        rank: int = 0,
        world: int = 1,
        timeout: float | None = None,
        windows: Mapping[str, Window] | None = None,
        fields: Sequence[str] | None = None,
    ) -> Batch[Array]:
        """Whole chunks, laid end to end: as many as fit `rows`, and at least one. It waits as `sample` does."""
        return self._sample(_request(table, rows, timeout, windows, fields, Sequences(int(rank), int(world))))

    def _sample(self, request: Sample) -> Batch[Array]:
        self._client.poll()
        return read_batch(self._channel.call(request, parked=_parked(request)))

    def update(
        self,
        table: str,
        ids: ArrayLike,
        priority: ArrayLike | None = None,
        data: Mapping[str, ArrayLike] | None = None,
    ) -> int:
        """Give sampled items new priorities or field values. Returns how many of them are gone."""
        self._channel.check()
        arrays = update_arrays(*_changes(ids, priority, data))
        return self._channel.call(UpdateExperience(table), arrays).body(Updated).ignored

    def send_update(
        self,
        table: str,
        ids: ArrayLike,
        priority: ArrayLike | None = None,
        data: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """As `update`, without waiting for the answer. A refusal is raised by a later call."""
        self._client.poll()
        self._client.update(table, *_changes(ids, priority, data))

    def act(
        self,
        observation: ArrayLike | Mapping[str, ArrayLike],
        legal: ArrayLike | None = None,
        *,
        explore: bool = True,
        task: str = "",
    ) -> Acted:
        """The newest policy's actions for a batch of observations, from a run that serves ACT."""
        if not self._access.act:
            raise InputError("this connection file has no `act` address. Start the run with actors.serve_act = true")
        self._service = self._service or Channel(SocketLink(self._access.act, self._access), self._timeout)
        parts = observation if isinstance(observation, Mapping) else {"observation": observation}
        arrays = {name: np.asarray(part) for name, part in parts.items()}
        if legal is not None:
            arrays["legal"] = np.asarray(legal) != 0
        reply = self._service.call(Act(bool(explore), task), arrays)
        columns = {name.removeprefix("column/"): unpack(column).copy() for name, column in reply.arrays.items()}
        action, info = columns.pop("action"), reply.body(WeightsInfo)
        self._heartbeat.work += len(action)
        self._heartbeat.beat(info)
        self._client.poll()
        return Acted(action, columns, info.version)

    def add_result(
        self, score: float, length: int, statistics: Mapping[str, float] | None = None, *, task: str = ""
    ) -> None:
        """An episode's return, for `status` and the learner's log. A refusal is raised by the next call."""
        self._client.poll()
        numbers = {name: float(value) for name, value in (statistics or {}).items()}
        self._client.add_results([Episode(float(score), int(length), numbers)], task)

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = msgspec.to_builtins(self._status())
        return status

    def _status(self) -> ServerStatus:
        status = self._channel.call(Status()).body(ServerStatus)
        self._channel.check()
        return status

    def close(self) -> None:
        """Flush, then disconnect."""
        try:
            self.flush()
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        self._channel.close()
        if self._service:
            self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # a flush could wait for ever, or hide the error behind its own
            self._disconnect()


def _request(
    table: str,
    count: int,
    timeout: float | None,
    windows: Mapping[str, Window] | None,
    fields: Sequence[str] | None,
    sequences: Sequences | None = None,
) -> Sample:
    seconds, wanted = None if timeout is None else float(timeout), None if fields is None else list(fields)
    plain = {name: _plain(window) for name, window in (windows or {}).items()}
    return Sample(table, int(count), seconds, wanted, plain, sequences=sequences)


def _parked(request: Sample) -> float:
    return math.inf if request.timeout is None else request.timeout


def _changes(
    ids: ArrayLike, priority: ArrayLike | None, data: Mapping[str, ArrayLike] | None
) -> tuple[Array, Array | None, dict[str, Array]]:
    ids = np.atleast_1d(ids)
    return ids, _per_item(priority, len(ids)), {name: np.asarray(column) for name, column in (data or {}).items()}


def _per_item(priority: ArrayLike | None, count: int) -> Array | None:
    if priority is None:
        return None
    values = np.asarray(priority)
    return np.full(count, values) if values.ndim == 0 else values


def _plain(window: Window) -> Window:
    """Offsets may be a range or an array."""
    offsets = None if window.offsets is None else tuple(map(int, window.offsets))
    return msgspec.structs.replace(window, offsets=offsets)
