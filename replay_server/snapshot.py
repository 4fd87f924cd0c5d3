"""A table's snapshot: what changes after insertion, and so is not in the journal's segments.

It is one record of two frames: `TableState` in msgpack, then a safetensors file of priorities and rewritten fields.
"""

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


class Counters(msgspec.Struct):
    """A table's running totals, and the highest priority that it has seen."""

    env_steps: int = 0
    sampled: int = 0
    ignored_updates: int = 0
    dropped: int = 0  # queue items that a sampler gave back too late
    max_priority: float = 1.0


class TableState(msgspec.Struct):
    """All of a snapshot but its arrays. The names of these fields are keys of the stored format."""

    format: int
    first: Position  # the oldest row and item
    stop: Position  # the next row and item to be inserted
    fields: dict[str, Field]
    tally: Counters
    paid: float  # of the rate limiter: sampled / samples_per_insert
    receipts: dict[str, list[int]]  # of the deduplicator: each client's stored message numbers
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
        return Snapshot(msgspec.msgpack.decode(state, type=TableState), safetensors.numpy.load(bytes(columns)))
