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
    BoundLag,
    Failure,
    GetWeights,
    PutWeights,
    Reserve,
    Resize,
    Sample,
    ServerStatus,
    Settle,
    Status,
    TableStatus,
    Updated,
    UpdateExperience,
    WeightsInfo,
)
from protocol.process.meters import Rate
from protocol.tables import TableSpec
from protocol.transport.access import Keys
from protocol.transport.listener import Call, Dispatcher, Handlers, Listener
from protocol.transport.peers import Peer
from protocol.transport.wire import MAX_OUTSTANDING, Frames
from replay_server.admission import Admission
from replay_server.client_stats import ClientStats
from replay_server.deduplicator import Deduplicator
from replay_server.journalled_table import JournalledTable
from replay_server.ledger import Ledger
from replay_server.sampling import Sampling
from replay_server.validation import validate_vector
from replay_server.weights import Weights, WeightsStore

# Nothing wakes the server when a client catches up on its replies, so it looks this often while one is behind.
BACKLOG_POLL_SECONDS = 0.005
# How long a starting server waits for an earlier one, which may be shutting down, to release the folder.
LOCK_SECONDS = 3.0

Handler = Callable[[Call, Any], None]


class ReplayServer:
    """Serves the tables in `specs` and the newest weights, from one thread. `folder` holds the journal.

    Clients that send or fetch weights at `weights_address` hold up none of those at `address`.
    """

    def __init__(
        self,
        specs: Mapping[str, TableSpec],
        folder: Path,
        address: str,
        keys: Keys,
        seed: int | None = None,
        weights_address: str = "",
    ) -> None:
        # Refuse NaN and infinity. A run sets this, as one would ruin its learner; `repertory serve` stores any value.
        self.finite_only = False
        for name, spec in specs.items():
            spec.check(name)
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = files.lock(folder / "lock", "another replay server", patience=LOCK_SECONDS)
        try:
            self._open(specs, folder, seed)
            self._listener = Listener(address, keys, weights_address)
        except BaseException:
            os.close(self._lock)
            raise
        self.address = self._listener.address
        self._weights = WeightsStore()
        self._client_stats = ClientStats()
        self._result_deduplicator = Deduplicator()
        self._busy_seconds = 0.0
        self._busy = Rate()
        self._deferred: dict[Peer, list[tuple[Handler, Call, Any]]] = {}
        self._admission = Admission(self._table, self._ledger.epoch)
        handlers: Handlers = {
            AddExperience: self._add_experience,
            Sample: self._sample,
            Settle: self._settle,
            BoundLag: self._admission.bound,
            Reserve: self._admission.reserve,
            Resize: self._admission.resize,
            UpdateExperience: self._update_experience,
            AddTrajectoryResult: self._add_trajectory_result,
            PutWeights: self._put_weights,
            GetWeights: self._deferred_while_backlogged(self._weights.get),
            Status: self._deferred_while_backlogged(self._status),
        }
        self._dispatch = Dispatcher(handlers, self._stamp)

    def _open(self, specs: Mapping[str, TableSpec], folder: Path, seed: int | None) -> None:
        self._ledger = Ledger(folder)
        random = self._generator(seed)
        self._tables = {
            name: self._open_table(name, spec, folder / "tables" / name, random) for name, spec in specs.items()
        }
        self._sampling = {name: Sampling(table, self._env_steps) for name, table in self._tables.items()}

    def _generator(self, seed: int | None) -> np.random.Generator:
        return np.random.default_rng(None if seed is None else [seed, self._ledger.epoch])

    def _open_table(self, name: str, spec: TableSpec, folder: Path, random: np.random.Generator) -> JournalledTable:
        return JournalledTable(name, spec, folder, self._ledger.epoch, random)

    def handle(self, peer: Peer, frames: Frames) -> None:
        """Answer one request, or park it."""
        self._dispatch(peer, frames)

    def step(self, wait: float) -> bool:
        """Wait up to `wait` seconds for requests and answer them. Then see to timeouts and snapshots."""
        if self._deferred or any(sampling.backlogged for sampling in self._sampling.values()):
            wait = min(wait, BACKLOG_POLL_SECONDS)
        arrived = self._listener.wait(wait)
        began = time.monotonic()
        if arrived:
            for peer, frames in self._listener.requests():
                self.handle(peer, frames)
        self._answer_deferred()
        for sampling in self._sampling.values():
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

    def _stamp(self) -> tuple[int, int]:
        """The epoch and the weights' version, which every reply carries."""
        return self._ledger.epoch, self._weights.version

    def count_earlier_steps(self, steps: int) -> None:
        """Add the environment steps of experience that this replay has never held."""
        next(iter(self._tables.values())).counters.env_steps += steps

    def _env_steps(self) -> int:
        return sum(table.counters.env_steps for table in self._tables.values())

    def tables(self) -> dict[str, TableStatus]:
        return {name: table.status() for name, table in self._tables.items()}

    def stored(self) -> dict[str, tuple[int, int]]:
        """For each table, how many items this process holds, and how many it has ever taken."""
        return {name: (table.size, table.inserted) for name, table in self._tables.items()}

    def _table(self, name: str) -> JournalledTable:
        if name not in self._tables:
            raise unknown("table", name, self._tables)
        return self._tables[name]

    def _deferred_while_backlogged(self, handler: Handler) -> Handler:
        """Wrap a handler whose reply may be large, so that it waits while its client has too many replies unread."""

        def handle(call: Call, request: Any) -> None:
            if call.peer not in self._deferred and not call.peer.backlogged():  # or it would overtake earlier ones
                handler(call, request)
            elif len(self._deferred.setdefault(call.peer, [])) < MAX_OUTSTANDING:
                self._deferred[call.peer].append((handle, call, request))
            else:
                raise InputError(f"a client may have at most {MAX_OUTSTANDING} requests waiting")

        return handle

    def _answer_deferred(self) -> None:
        """Answer the clients that have caught up on their replies, and forget those that have gone."""
        for peer in [peer for peer in self._deferred if not (peer.connected and peer.backlogged())]:
            for handle, call, request in self._deferred.pop(peer):
                if peer.connected:
                    handle(call, request)

    def _add_experience(self, call: Call, request: AddExperience) -> None:
        table = self._table(request.table)
        self._check_finite(call)
        before = table.counters.env_steps
        inserted = table.inserted
        try:
            table.add(call.message, request.steps)
        except TimeoutError as error:
            call.refuse(Failure("timeout", str(error)))
            return
        self._count_steps(call, table.counters.env_steps - before)
        self._sampling[table.name].serve()
        self._admission.inserted(call.peer, table.name, table.inserted - inserted)
        call.reply(Added({name: table.credit for name, table in self._tables.items()}))

    def _count_steps(self, call: Call, steps: int) -> None:
        self._client_stats.add_steps(_sender(call), call.peer.host, steps)

    def _check_finite(self, call: Call) -> None:
        if self.finite_only:
            for name, values in not_finite(call.message.arrays).items():
                field = name.partition("/")[2]
                value = values[~np.isfinite(values)][0]
                raise InputError(f"field {field!r} holds {value}, which a run cannot learn from. Nothing was stored")

    def _sample(self, call: Call, request: Sample) -> None:
        self._sampling[self._table(request.table).name].request(call, request)

    def _settle(self, call: Call, request: Settle) -> None:
        for sampling in self._sampling.values():
            sampling.settle(call.peer, request.keep, request.cancel)
        call.reply({})

    def _update_experience(self, call: Call, request: UpdateExperience) -> None:
        self._check_finite(call)
        call.reply(Updated(self._table(request.table).update(call.message.arrays)))

    def _add_trajectory_result(self, call: Call, request: AddTrajectoryResult) -> None:
        sender = call.message.header
        if not self._result_deduplicator.has(sender.client, sender.id):
            self._client_stats.add_episodes(request.episodes, request.task)
            self._result_deduplicator.add(sender.client, sender.id)
        call.reply({})

    def _put_weights(self, call: Call, request: PutWeights) -> None:
        weights = validate_vector(call.message.arrays, "weights", "u")
        if weights.dtype != np.uint8:
            raise InputError("'weights' must be the uint8 bytes of a safetensors file")
        parts = self._weights.collect(call.message.header.client, request, weights)
        if not parts:
            call.reply(WeightsInfo())
            return
        info = msgspec.structs.replace(request.info, version=self._ledger.next_version(above=request.info.version))
        self._keep_weights(Weights(info, parts))
        call.reply(info)

    def _keep_weights(self, weights: Weights) -> None:
        self._weights.newest = weights

    def _status(self, call: Call, request: Status) -> None:
        if request.report:
            self._client_stats.add_report(_sender(call), request.report)
        call.reply(self._describe(request.brief))

    def _describe(self, brief: bool) -> ServerStatus:
        status = ServerStatus(
            host=socket.gethostname(),
            pid=os.getpid(),
            epoch=self._ledger.epoch,
            weights_version=self._weights.version,
            env_steps=self._env_steps(),
            busy=self._busy.measure(self._busy_seconds),
            tables=self.tables(),
        )
        if not brief:
            status.results, status.reports = self._client_stats.scores.results(), self._client_stats.reports()
            status.task_results = self._client_stats.task_results()
        return status


def _sender(call: Call) -> object:
    """A key for the calling client: the id that it chose, or else that of its connection."""
    return call.message.header.client or call.peer.identity
