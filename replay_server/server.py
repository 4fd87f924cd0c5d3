"""The replay server: a handler for each instruction, and the loop that feeds them."""

import os
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from protocol.errors import InputError, unknown
from protocol.finite import not_finite
from protocol.formats import files
from protocol.messages import (
    Added,
    AddExperience,
    AddTrajectoryResult,
    Failure,
    GetWeights,
    PutWeights,
    Sample,
    ServerStatus,
    Settle,
    Status,
    TableStatus,
    Updated,
    UpdateExperience,
    WeightsInfo,
)
from protocol.meters import Rate
from protocol.tables import TableSpec
from protocol.transport.access import Keys
from protocol.transport.listener import Call, Dispatcher, Handlers, Listener
from protocol.transport.packing import Array
from protocol.transport.peers import Peer
from protocol.transport.wire import MAX_OUTSTANDING
from replay_server.client_stats import ClientStats
from replay_server.deduplicator import Deduplicator
from replay_server.ledger import Ledger
from replay_server.sampling import Sampling
from replay_server.table import Table
from replay_server.validation import vector

# Nothing wakes the server when a client catches up on its replies, so it looks this often while one is behind.
BACKLOG_POLL_SECONDS = 0.005

Handler = Callable[[Call, Any], None]


class ReplayServer:
    def __init__(
        self, specs: Mapping[str, TableSpec], folder: Path, address: str, keys: Keys, seed: int | None = None
    ) -> None:
        self.finite_only = False  # a run's server sets it, as its learner survives no NaN. `repertory serve` stores any
        for name, spec in specs.items():
            spec.check(name)
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = files.lock(folder / "lock", "another replay server", patience=3.0)
        try:
            self._open(specs, folder, seed)
            self._listener = Listener(address, keys)
        except BaseException:
            os.close(self._lock)
            raise
        self.address = self._listener.address
        self._weights: tuple[WeightsInfo, Array] | None = None
        self._board, self._result_receipts = ClientStats(), Deduplicator()
        self._busy_seconds, self._busy = 0.0, Rate()
        self._deferred: dict[Peer, list[tuple[Handler, Call, Any]]] = {}
        handlers: Handlers = {
            AddExperience: self._add_experience,
            Sample: self._sample,
            Settle: self._settle,
            UpdateExperience: self._update_experience,
            AddTrajectoryResult: self._add_trajectory_result,
            PutWeights: self._put_weights,
            GetWeights: self._once_reading(self._get_weights),
            Status: self._once_reading(self._status),
        }
        self.handle = Dispatcher(handlers, lambda: (self._ledger.epoch, self._weights_version))

    def _open(self, specs: Mapping[str, TableSpec], folder: Path, seed: int | None) -> None:
        self._ledger = Ledger(folder)
        epoch = self._ledger.epoch
        random = np.random.default_rng(None if seed is None else [seed, epoch])
        self._tables = {
            name: Table(name, spec, folder / "tables" / name, epoch, random) for name, spec in specs.items()
        }
        self._samplers = {name: Sampling(table, lambda: self._env_steps) for name, table in self._tables.items()}

    def step(self, wait: float) -> bool:
        if self._deferred or any(sampling.backlogged for sampling in self._samplers.values()):
            wait = min(wait, BACKLOG_POLL_SECONDS)
        arrived = self._listener.wait(wait)
        began = time.monotonic()
        for peer, frames in self._listener.requests() if arrived else ():
            self.handle(peer, frames)
        self._answer_deferred()
        for sampling in self._samplers.values():
            sampling.maintain()
        for table in self._tables.values():
            table.maintain()
        self._busy_seconds += time.monotonic() - began
        return True

    def close(self) -> None:
        self._listener.close()
        try:
            self._ledger.close()
            for table in self._tables.values():
                table.close()
        finally:
            os.close(self._lock)

    @property
    def _weights_version(self) -> int:
        return self._weights[0].version if self._weights else 0

    @property
    def _env_steps(self) -> int:
        return sum(table.tally.env_steps for table in self._tables.values())

    def tables(self) -> dict[str, TableStatus]:
        return {name: table.status() for name, table in self._tables.items()}

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            raise unknown("table", name, self._tables)
        return self._tables[name]

    def _once_reading(self, handler: Handler) -> Handler:
        """For an instruction whose reply may be large: it waits while its client has too many replies unread."""

        def handle(call: Call, request: Any) -> None:
            if not call.peer.backlogged():
                handler(call, request)
            elif len(self._deferred.setdefault(call.peer, [])) < MAX_OUTSTANDING:
                self._deferred[call.peer].append((handle, call, request))
            else:
                raise InputError(f"a client may have at most {MAX_OUTSTANDING} requests waiting")

        return handle

    def _answer_deferred(self) -> None:
        for peer in [peer for peer in self._deferred if not (peer.connected and peer.backlogged())]:
            for handle, call, request in self._deferred.pop(peer):
                if peer.connected:
                    handle(call, request)

    def _add_experience(self, call: Call, request: AddExperience) -> None:
        table = self._table(request.table)
        self._check_finite(call)
        before = table.tally.env_steps
        try:
            table.add(call.message, request.steps)
        except TimeoutError as error:
            call.refuse(Failure("timeout", str(error)))
            return
        self._board.add_steps(_sender(call), call.peer.host, table.tally.env_steps - before)
        self._samplers[table.name].serve()
        call.reply(Added({name: table.credit for name, table in self._tables.items()}))

    def _check_finite(self, call: Call) -> None:
        if self.finite_only:
            for name, values in not_finite(call.message.arrays).items():
                field, value = name.partition("/")[2], values[~np.isfinite(values)][0]
                raise InputError(f"field {field!r} holds {value}, which a run cannot learn from. Nothing was stored")

    def _sample(self, call: Call, request: Sample) -> None:
        self._samplers[self._table(request.table).name].request(call, request)

    def _settle(self, call: Call, request: Settle) -> None:
        for sampling in self._samplers.values():
            sampling.settle(call.peer, request.keep, request.cancel)
        call.reply({})

    def _update_experience(self, call: Call, request: UpdateExperience) -> None:
        self._check_finite(call)
        call.reply(Updated(self._table(request.table).update(call.message.arrays)))

    def _add_trajectory_result(self, call: Call, request: AddTrajectoryResult) -> None:
        sender = call.message.header
        if not self._result_receipts.has(sender.client, sender.id):
            self._board.add_episodes(request.episodes, request.task)
            self._result_receipts.add(sender.client, sender.id)
        call.reply({})

    def _put_weights(self, call: Call, request: PutWeights) -> None:
        weights = vector(call.message.arrays, "weights", "u")
        if weights.dtype != np.uint8:
            raise InputError("'weights' must be the uint8 bytes of a safetensors file")
        version = self._ledger.next_version(above=request.info.version)
        self._weights = (msgspec.structs.replace(request.info, version=version), weights)
        call.reply(self._weights[0])

    def _get_weights(self, call: Call, request: GetWeights) -> None:
        if self._weights and self._weights_version > request.newer_than:
            call.reply(self._weights[0], {"weights": self._weights[1]})
        else:
            call.reply(WeightsInfo(self._weights_version))

    def _status(self, call: Call, request: Status) -> None:
        if request.report:
            self._board.add_report(_sender(call), request.report)
        status = ServerStatus(
            host=socket.gethostname(),
            pid=os.getpid(),
            epoch=self._ledger.epoch,
            weights_version=self._weights_version,
            env_steps=self._env_steps,
            busy=self._busy.measure(self._busy_seconds),
            tables=self.tables(),
        )
        if not request.brief:
            status.results, status.reports = self._board.scores.results(), self._board.reports()
            status.task_results = self._board.task_results()
        call.reply(status)


def _sender(call: Call) -> object:
    return call.message.header.client or call.peer.identity
