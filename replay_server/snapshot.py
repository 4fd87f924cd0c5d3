"""What changes in a table after insertion, as one record: the counters, then a safetensors file."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import safetensors.numpy

from protocol.errors import InputError, check_format
from protocol.tables import Field
from protocol.transport.packing import Array
from replay_server.queue import QueueState
from replay_server.records import encode_record, read_records
from replay_server.storage import Position
from replay_server.sweep import Pass

FORMAT = 1


class Tally(msgspec.Struct):
    env_steps: int = 0
    sampled: int = 0
    ignored_updates: int = 0
    dropped: int = 0  # queue items that a sampler gave back too late
    max_priority: float = 1.0


class TableState(msgspec.Struct):
    format: int
    first: Position  # the oldest row and item
    stop: Position
    fields: dict[str, Field]
    tally: Tally
    paid: float
    receipts: dict[str, list[int]]
    sweep: Pass | None = None
    queue: QueueState | None = None


@dataclass(frozen=True)
class Snapshot:
    state: TableState
    columns: dict[str, Array]  # `priority` for each item, `row/NAME` for each row of a rewritten field

    def encode(self) -> bytes:
        return encode_record([msgspec.msgpack.encode(self.state), safetensors.numpy.save(self.columns)])

    @staticmethod
    def read(path: Path) -> "Snapshot":
        records = list(read_records(path)) if path.exists() else []
        if len(records) != 1:
            raise InputError(f"{path}: is missing or damaged")
        state, columns = records[0]
        check_format(path, msgspec.msgpack.decode(state).get("format"), FORMAT)
        return Snapshot(msgspec.msgpack.decode(state, type=TableState), safetensors.numpy.load(columns))
