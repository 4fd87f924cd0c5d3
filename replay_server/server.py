"""The replay server: a handler for each instruction, and the loop that feeds them."""

import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np

from protocol import files
from protocol.access import Keys
from protocol.errors import InputError, unknown
from protocol.listener import Call, Dispatcher, Handlers, Listener
from protocol.messages import (
    Added,
    AddExperience,
    AddTrajectoryResult,
    GetWeights,
    PutWeights,
    Sample,
    ServerStatus,
    Status,
    TableStatus,
    Updated,
    UpdateExperience,
    WeightsInfo,
)
from protocol.meters import Rate
from protocol.packing import Array
from protocol.tables import TableSpec
from replay_server.board import Board
from replay_server.intake import vector
from replay_server.receipts import Receipts
from replay_server.sampling import Sampling
from replay_server.table import Table

FORMAT = 1
# Weights versions are reserved on disk in blocks, so that they only rise and yet cost no write each.
VERSION_BLOCK = 1000


class Ledger(msgspec.Struct):
    """server.json."""

    format: int
    epoch: int = 0
    reserved_versions: int = 0


class ReplayServer:
    def __init__(
        self, specs: Mapping[str, TableSpec], folder: Path, address: str, keys: Keys, seed: int | None = None
    ) -> None:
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
        self._board, self._result_receipts = Board(), Receipts()
        self._busy_seconds, self._busy = 0.0, Rate()
        handlers: Handlers = {
            AddExperience: self._add_experience,
            Sample: self._sample,
            UpdateExperience: self._update_experience,
            AddTrajectoryResult: self._add_trajectory_result,
            PutWeights: self._put_weights,
            GetWeights: self._get_weights,
            Status: self._status,
        }
        self.handle = Dispatcher(handlers, lambda: (self._ledger.epoch, self._weights_version))

    def _open(self, specs: Mapping[str, TableSpec], folder: Path, seed: int | None) -> None:
        self._ledger_path = path = folder / "server.json"
        used = path.exists() or (folder / "tables").exists()
        self._ledger = files.read_json(path, Ledger, FORMAT) if used else Ledger(FORMAT)
        self._ledger.epoch += 1
        self._last_version = self._ledger.reserved_versions
        files.write_json(path, self._ledger)
        epoch = self._ledger.epoch
        random = np.random.default_rng(None if seed is None else [seed, epoch])
        self._tables = {
            name: Table(name, spec, folder / "tables" / name, epoch, random) for name, spec in specs.items()
        }
        self._samplers = {name: Sampling(table) for name, table in self._tables.items()}

    def step(self, wait: float) -> bool:
        arrived = self._listener.wait(wait)
        began = time.monotonic()
        for peer, frames in self._listener.requests() if arrived else ():
            self.handle(peer, frames)
        self._serve_samplers()  # for their deadlines
        for table in self._tables.values():
            table.maintain()
        self._busy_seconds += time.monotonic() - began
        return True

    def close(self) -> None:
        self._listener.close()
        try:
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

    def _serve_samplers(self) -> None:
        env_steps = self._env_steps
        for sampling in self._samplers.values():
            sampling.serve(env_steps)

    def _add_experience(self, call: Call, request: AddExperience) -> None:
        table = self._table(request.table)
        before = table.tally.env_steps
        table.add(call.message, request.steps)
        self._board.add_steps(_sender(call), call.peer.host, table.tally.env_steps - before)
        self._serve_samplers()
        call.reply(Added({name: table.credit for name, table in self._tables.items()}))

    def _sample(self, call: Call, request: Sample) -> None:
        sampling = self._samplers[self._table(request.table).name]
        sampling.park(call, request)
        sampling.serve(self._env_steps)

    def _update_experience(self, call: Call, request: UpdateExperience) -> None:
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
        version = max(self._last_version, request.info.version) + 1
        if version > self._ledger.reserved_versions:
            ledger = msgspec.structs.replace(self._ledger, reserved_versions=version + VERSION_BLOCK - 1)
            files.write_json(self._ledger_path, ledger)
            self._ledger = ledger
        self._last_version = version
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
