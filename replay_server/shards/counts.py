"""What shards know of each other: counts in a memory-mapped file. Each writes its own row, and reads all.

A row outlives its shard's process, so the others carry on while that restarts. Each launch starts with a new file.
"""

import mmap
import os
import shutil
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np

from protocol.formats import files
from protocol.tables import Field
from replay_server.shards.layout import Layout


class ServerCounts(NamedTuple):
    pid: int  # 0 until the shard has first opened its tables
    epoch: int
    weights_version: int
    env_steps: int
    busy: float


class TableCounts(NamedTuple):
    """One shard's part of a table."""

    inserted: int
    size: int
    mass: float  # the sum of its items' weights in a draw
    sampled: int
    paid: float  # of the rate limiter: sampled / samples_per_insert, for the batches that this shard admitted
    served: int  # items that it gave as its parts of batches that the first shard divided
    bytes: int
    item_bytes: float  # the mean size of a queue's items
    ignored_updates: int
    dropped: int
    max_priority: float
    first_chunk: int
    stop_chunk: int
    newest_place: int  # of its newest chunk, among all the table's items in the order of their insertion


Row = TypeVar("Row", ServerCounts, TableCounts)


def _dtype(kind: type[Row]) -> np.dtype[Any]:
    return np.dtype([(name, np.int64 if of is int else np.float64) for name, of in kind.__annotations__.items()])


class Rows(Generic[Row]):
    """A row for each shard. Each value is written and read whole, but a reader may see a row half updated."""

    def __init__(self, kind: type[Row], path: Path) -> None:
        self._kind: type[Row] = kind
        with path.open("r+b") as file:
            self._array = np.frombuffer(mmap.mmap(file.fileno(), 0), _dtype(kind))

    def read(self) -> list[Row]:
        return list(map(self._kind._make, self._array.tolist()))

    def write(self, shard: int, row: Row) -> None:
        self._array[shard] = row


class SharedCounts:
    """The folder `shared`, inside the replay folder."""

    def __init__(self, replay_folder: Path) -> None:
        self._folder = replay_folder / "shared"

    def create(self, layout: Layout) -> None:
        """Start afresh, before any shard does."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        # The zeros are written out, as a full disk would otherwise end a shard with SIGBUS.
        (self._folder / "servers").write_bytes(bytes(layout.shards * _dtype(ServerCounts).itemsize))
        for name in layout.tables:
            (self._folder / f"{name}.counts").write_bytes(bytes(layout.shards * _dtype(TableCounts).itemsize))

    def servers(self) -> Rows[ServerCounts]:
        return Rows(ServerCounts, self._folder / "servers")

    def table(self, name: str) -> Rows[TableCounts]:
        return Rows(TableCounts, self._folder / f"{name}.counts")

    def agree_on_fields(self, table: str, proposed: dict[str, Field]) -> dict[str, Field]:
        """The fields of a table that declares none: the first that any shard has proposed, if one has."""
        path = self._folder / f"{table}.fields"
        lock = files.lock(self._folder / "lock", "another shard", patience=10.0)
        try:
            if proposed and not path.exists():
                files.write_atomically(path, msgspec.json.encode(proposed), durable=False)
            return msgspec.json.decode(path.read_bytes(), type=dict[str, Field]) if path.exists() else {}
        finally:
            os.close(lock)
