"""One table on disk: its chunks in segment files, and a snapshot of what changes after insertion.

A snapshot is written after the segments are synced and before any is deleted. So the segments always
cover the snapshot's items, and a missing file is noticed. The serving thread only appends: a second thread syncs.
"""

import errno
import logging
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct

from protocol.errors import InputError, check_format
from protocol.formats.files import sync, write_atomically
from protocol.tables import TableSpec
from protocol.transport import wire
from protocol.transport.packing import Column
from protocol.transport.wire import Header, Message
from replay_server.records import TornError, encode_record, read_records
from replay_server.snapshot import Snapshot
from replay_server.storage import Position

FORMAT = 1
SNAPSHOT_SECONDS = 10.0
MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES = 2**16, 2**26
SEGMENTS_PER_TABLE = 8
# Evicted segments are deleted only after a snapshot. Once they take this much, the server waits for the disk.
MAX_EVICTED_BYTES = 2**30
# A record always has `lengths`, `item` and `priority`, which its message may have left out.
MAX_RECORD_ARRAYS = wire.MAX_ARRAYS + 3
OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)

log = logging.getLogger("repertory.replay")


class Entry(Struct, omit_defaults=True):
    """The body of a segment's record. The record's header keeps the sender's id and number."""

    format: int
    position: Position
    env_steps: int  # the table's total, with this record
    place: int | None = None  # in a shard: how many items all the table's shards had before this record


class Journal:
    """A table's write-ahead log: it appends records to segments, and writes snapshots in the background."""

    def __init__(self, folder: Path, spec: TableSpec, shards: int = 1) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._spec = spec
        self._segments_per_table = SEGMENTS_PER_TABLE * shards
        self.snapshot_path = folder / "snapshot"
        self.torn = False  # reading dropped records that a crash had left incomplete
        # A segment is known by the number of its first item, which is also its file's name.
        self._segments = sorted(int(path.stem) for path in folder.glob("*.segment") if path.stem.isdecimal())
        self._sizes = {first: self._path(first).stat().st_size for first in self._segments}  # of closed segments
        self._synced_before = 0  # segments that start before this item are on the disk
        self.behind = False  # the last snapshot could not be written, and is due again
        self._descriptor: int | None = None  # of the segment that is open for appending
        self._size = 0  # of that segment, in bytes
        # Syncing is slow, and on the serving thread it would stall the learner.
        self._saver = ThreadPoolExecutor(1)
        self._saving: Future[tuple[int, list[int]]] | None = None
        self._due = time.monotonic() + SNAPSHOT_SECONDS

    def _path(self, first_item: int) -> Path:
        return self.folder / f"{first_item:016}.segment"

    def read(self, first_item: int, synced_stop: int) -> Iterator[tuple[Path, Entry, Message]]:
        """The records of the segments that reach past `first_item`, oldest first. A torn tail is cut off.

        The items before `synced_stop` were synced, so a power cut can have torn only later ones.
        """
        for first in self._segments[len(self._evicted(first_item)) :]:
            path = self._path(first)
            try:
                for frames in read_records(path):
                    message = wire.decode(frames, wire.decode_header(frames, MAX_RECORD_ARRAYS))
                    check_format(path, message.body(dict).get("format"), FORMAT)
                    yield path, message.body(Entry), message
            except TornError as torn:
                later = [other for other in self._segments if other > first]
                if later and later[0] <= synced_stop:
                    raise
                log.warning("%s: dropped a torn tail of %d bytes", path, path.stat().st_size - torn.offset)
                os.truncate(path, torn.offset)
                self.torn = True
                if later:
                    self.cut_before(self._path(later[0]), synced=False)
                return

    def cut_before(self, path: Path, synced: bool) -> None:
        """Set aside this segment and all later ones, because a power cut took the records before it.

        If the missing records were `synced`, no power cut explains the gap, and it is raised as damage.
        """
        if synced or int(path.stem) == self._segments[0]:
            raise InputError(f"{path}: is damaged, or the segment before it is missing")
        while self._segments[-1] >= int(path.stem):
            later = self._path(self._segments.pop())
            log.warning("%s: follows records that never reached the disk, and is set aside as .orphan", later)
            later.replace(later.with_suffix(".orphan"))
        self.torn = True

    def read_snapshot(self) -> Snapshot | None:
        """The stored snapshot, or None for a new table."""
        return Snapshot.read(self.snapshot_path) if self._segments or self.snapshot_path.exists() else None

    def append(self, sender: Header, entry: Entry, arrays: Mapping[str, Column]) -> None:
        """Once this returns, the record survives the process. If it raises, nothing was written."""
        if self._descriptor is None or self._is_full(entry.position.item):
            self._open_segment(entry.position.item)
        assert self._descriptor is not None
        header = Header(wire.VERSION, sender.id, client=sender.client)
        record = memoryview(encode_record(wire.encode(header, entry, arrays)))
        written = 0
        try:
            while written < len(record):
                written += os.write(self._descriptor, record[written:])
        except OSError as error:
            os.ftruncate(self._descriptor, self._size)
            raise OSError(error.errno, error.strerror, str(self._path(self._segments[-1]))) from None
        self._size += written

    def _is_full(self, next_item: int) -> bool:
        """Whether to start a new segment: this one is large, or holds its share of the table and is not tiny."""
        share = (next_item - self._segments[-1]) / self._spec.capacity
        if self._spec.max_bytes:
            share = max(share, self._size / self._spec.max_bytes)
        return self._size >= (MIN_SEGMENT_BYTES if share * self._segments_per_table >= 1 else MAX_SEGMENT_BYTES)

    def _open_segment(self, first_item: int) -> None:
        try:
            descriptor = os.open(self._path(first_item), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        except OSError as error:
            if error.errno in OUT_OF_FILES and self._descriptor is not None:
                return  # clients hold every descriptor, so the open segment grows for now
            raise
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._sizes[self._segments[-1]] = self._size
        self._descriptor = descriptor
        self._size = 0
        if first_item not in self._segments[-1:]:  # a crash may have left this segment empty
            self._segments.append(first_item)

    def _evicted(self, first_item: int) -> list[int]:
        """The segments that hold no live item. The newest always stays."""
        return [first for first, stop in zip(self._segments, self._segments[1:], strict=False) if stop <= first_item]

    def wants_snapshot(self, first_item: int) -> bool:
        """Whether a snapshot is due, or would let a segment be deleted. `first_item` is the oldest live item."""
        if self._saving and not self._saving.done():
            return sum(self._sizes.get(first, 0) for first in self._evicted(first_item)) >= MAX_EVICTED_BYTES
        self.wait()
        frees_segment = len(self._segments) > 1 and self._segments[1] <= first_item
        return time.monotonic() > self._due or (frees_segment and not self.behind)

    def save(self, snapshot: Snapshot) -> None:
        """In the background: sync the segments, write the snapshot, delete the evicted segments."""
        self.wait()
        evicted = self._evicted(snapshot.state.first.item)
        unsynced = [first for first in self._segments[len(evicted) :] if first >= self._synced_before]
        self._due = time.monotonic() + SNAPSHOT_SECONDS
        self._saving = self._saver.submit(self._save, snapshot, unsynced, evicted)

    def _save(self, snapshot: Snapshot, unsynced: list[int], evicted: list[int]) -> tuple[int, list[int]]:
        """Returns the newest segment that was synced, which may still grow, and the segments that were deleted."""
        for first in unsynced:
            sync(self._path(first))
        write_atomically(self.snapshot_path, snapshot.encode())
        for first in evicted:
            self._path(first).unlink()
        return max(unsynced, default=0), evicted

    def wait(self) -> None:
        """Wait for the snapshot that is being written, if any, and raise its error."""
        saving, self._saving = self._saving, None
        if not saving:
            return
        try:
            self._synced_before, deleted = saving.result()
        except OSError as error:
            if error.errno not in OUT_OF_FILES:
                raise
            log.warning(
                "%s: not written, as clients hold every file descriptor. Raise `ulimit -Hn`", self.snapshot_path
            )
            self.behind = True
            return
        self.behind = False
        del self._segments[: len(deleted)]
        for first in deleted:
            self._sizes.pop(first, None)

    def close(self) -> None:
        self._saver.shutdown()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        self.wait()
