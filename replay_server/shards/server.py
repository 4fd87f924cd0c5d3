"""A replay server that is one of several shards. The first also keeps the weights, the results and the reports."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from protocol.errors import InputError
from protocol.messages import Sample, ServerStatus
from protocol.tables import TableSpec
from protocol.transport.access import Keys
from protocol.transport.listener import Call
from protocol.transport.peers import Peer
from protocol.transport.wire import Frames
from replay_server.journalled_table import JournalledTable
from replay_server.server import ReplayServer
from replay_server.shards.counts import ServerCounts, SharedCounts
from replay_server.shards.integrity import check_shard, mark
from replay_server.shards.layout import Layout, shard_folder
from replay_server.shards.table import ShardTable
from replay_server.weights import Weights

# Nothing wakes a shard when another one's insert lets a parked sampler through, so it then looks this often.
PARKED_POLL_SECONDS = 0.005


class Shard(ReplayServer):
    """Shard number `shard` of the replay in `folder`, whose layout and shared counts must have been prepared."""

    def __init__(
        self,
        specs: Mapping[str, TableSpec],
        folder: Path,
        address: str,
        keys: Keys,
        seed: int | None,
        weights_address: str,
        shard: int,
    ) -> None:
        self._shard = shard
        self._layout = Layout.stored(folder)
        self._shared = SharedCounts(folder)
        self._servers = self._shared.servers()
        self._launching = not self._servers.read()[shard].pid
        self._started = False
        self._divided: dict[str, ShardTable] = {}
        own = {name: spec for name, spec in specs.items() if shard == 0 or name in self._layout.tables}
        check_shard(folder, self._layout, shard, own)
        super().__init__(own, shard_folder(folder, shard), address, keys, seed, weights_address)
        mark(folder, self._layout, shard)
        self._publish()

    def _generator(self, seed: int | None) -> np.random.Generator:
        return super()._generator(seed).spawn(self._shard + 1)[-1]

    def _open_table(self, name: str, spec: TableSpec, folder: Path, random: np.random.Generator) -> JournalledTable:
        if name not in self._layout.tables:
            return super()._open_table(name, spec, folder, random)
        self._divided[name] = ShardTable(name, spec, folder, self._ledger.epoch, random, self._shard, self._shared)
        return self._divided[name]

    def _publish(self) -> None:
        busy = self._busy.measure(self._busy_seconds)
        counts = ServerCounts(os.getpid(), self._ledger.epoch, self._weights.version, super()._env_steps(), busy)
        self._servers.write(self._shard, counts)

    def _start(self) -> bool:
        """Whether it can serve: the whole tables' counts mean nothing until every shard has recovered its part."""
        if not self._started and all(counts.pid for counts in self._servers.read()):
            self._started = True
            for table in self._divided.values():
                table.start(self._launching)
        return self._started

    def step(self, wait: float) -> bool:
        if not self._start():
            time.sleep(wait)
            return True
        if any(self._sampling[name].has_parked for name in self._divided):
            wait = min(wait, PARKED_POLL_SECONDS)
        super().step(wait)
        self._publish()
        return True

    def handle(self, peer: Peer, frames: Frames) -> None:
        self._start()  # a serial run calls this before the first step
        super().handle(peer, frames)

    def _stamp(self) -> tuple[int, int]:
        first = self._servers.read()[0]
        return first.epoch, first.weights_version

    def _env_steps(self) -> int:
        return sum(counts.env_steps for counts in self._servers.read())

    def _count_steps(self, call: Call, steps: int) -> None:
        self._publish()
        # A client that deals its chunks in turn sends each shard about as many steps.
        super()._count_steps(call, steps * max(1, call.message.header.shards))

    def _keep_weights(self, weights: Weights) -> None:
        if self._shard:
            raise InputError("only the first shard keeps weights")
        super()._keep_weights(weights)
        self._publish()

    def _sample(self, call: Call, request: Sample) -> None:
        if request.table in self._divided and call.message.header.shards != self._layout.shards:
            raise InputError(
                f"table {request.table!r} is divided among {self._layout.shards} shards, and this client would sample "
                "only some of them. Use the newest connection.json, with a version of Repertory that knows shards"
            )
        super()._sample(call, request)

    def _describe(self, brief: bool) -> ServerStatus:
        """The status of the whole replay, and unless it is `brief`, that of each shard."""
        status = super()._describe(brief)
        servers = self._servers.read()
        status.busy = max(counts.busy for counts in servers)
        if brief or self._shard:
            return status
        parts = {name: table.parts() for name, table in self._divided.items()}
        for shard, counts in enumerate(servers):
            tables = {name: each[shard] for name, each in parts.items()}
            own = ServerStatus(status.host, **counts._asdict(), tables=tables)
            if shard == 0:
                own = replace(own, tables=status.tables | tables, results=status.results)
                own.task_results = status.task_results
            status.shards.append(own)
        return status
