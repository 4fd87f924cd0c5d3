"""Buffers the rows of a batch of environments, and cuts them into chunks for the replay server.

A chunk is consecutive rows of one environment, with all the context that its items need. Each chunker is used in the
same way: `append` every step, `take` while it is `full`, and `drain` when play ends.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain

import lz4.block
import numpy as np

from protocol.errors import InputError
from protocol.interfaces.task import Cut
from protocol.tables import Chunks
from protocol.transport.packing import Array

# Episodes that end together are divided over messages of about this size.
MESSAGE_BYTES = 2**25
# The most that one message carries: half the server's limits, which leaves room for what `Algorithm.record` adds.
BLOCK_BYTES = 2**27
BLOCK_ROWS = 2**21
COMPRESSED_ROW_BYTES = 2048  # the size from which a row of an unfinished episode is worth compressing


class Chunker:
    """Cuts chunks of at most `cut.length` items, which also end where an episode ends.

    Rows are buffered in a block of [environments, before + length + after], which is cut all at once.
    """

    def __init__(self, cut: Cut, block: dict[str, Array] | None = None, filled: int | None = None) -> None:
        self._cut = cut
        self._width = cut.before + cut.length + cut.after
        self._block = block or {}
        self._filled = cut.before if filled is None else filled

    @property
    def full(self) -> bool:
        return self._filled == self._width

    def append(self, row: Mapping[str, Array]) -> None:
        """Buffer one step: [environments, ...] for each column."""
        if not self._block:
            for name, values in row.items():
                self._block[name] = np.zeros((len(values), self._width, *values.shape[1:]), values.dtype)
            self._block["last"][:, : self._cut.before] = True  # as if an episode had ended before the first
        for name, values in row.items():
            self._block[name][:, self._filled] = values
        self._filled += 1

    def take(self) -> Chunks | None:
        """Cut the full block into chunks, or None if it has no items. Its last rows stay, as the next block's first."""
        cut = self._cut
        chunks = self._cut_block()
        self._filled = cut.before + cut.after
        for column in self._block.values():
            column[:, : self._filled] = column[:, cut.length :]
        return chunks

    def _cut_block(self) -> Chunks | None:
        has_context = np.arange(self._width) < self._cut.before + self._cut.length
        return self._chunks(~self._block["last"] & has_context)

    def drain(self) -> Chunks | None:
        """Cut a partly filled block. A row is an item if the context after it is there, or its episode has ended."""
        if not self._block:
            return None
        last = self._block["last"][:, : self._filled]
        episode_ended = np.logical_or.accumulate(last[:, ::-1], axis=1)[:, ::-1]
        has_context = np.arange(self._filled) < self._filled - self._cut.after
        return self._chunks(~last & (episode_ended | has_context))

    def _chunks(self, item: Array) -> Chunks | None:
        """Split the block by environment and episode, and keep the chunks that have items.

        item: [environments, filled].
        """
        item[:, : self._cut.before] = False  # they were items of the previous block
        if not item.any():
            return None
        starts_chunk = np.ones_like(item)
        starts_chunk[:, 1:] = self._block["last"][:, : self._filled - 1]
        chunk_index = np.cumsum(starts_chunk).reshape(item.shape) - 1
        has_items = np.bincount(chunk_index.ravel(), weights=item.ravel()) > 0
        kept = has_items[chunk_index]
        rows = {name: column[:, : self._filled][kept] for name, column in self._block.items()}
        return Chunks(rows, np.bincount(chunk_index.ravel())[has_items], item[kept])


class UnrollChunker(Chunker):
    """Cuts fixed-length unrolls, as IMPALA needs: one chunk per environment, even across episode ends."""

    def _cut_block(self) -> Chunks:
        count = len(self._block["last"])
        rows = {name: column.copy().reshape(-1, *column.shape[2:]) for name, column in self._block.items()}
        item = np.arange(self._width) == self._cut.before
        return Chunks(rows, np.full(count, self._width), np.tile(item, count))

    def take_short(self) -> Chunks | None:
        """Cut an unroll now, however few rows there are, or None if there has never been one. No step is lost.

        The newest row only gives its observation to bootstrap from, and stays to begin the next unroll. So it is
        flagged `last`, as after a truncation, and is repeated to fill the unroll.
        """
        if self.full or not self._block:
            return self.take() if self._block else None
        cut, newest = self._cut, self._filled - 1
        for column in self._block.values():
            column[:, self._filled :] = column[:, newest, None]
        unrolls = self._cut_block()
        padding = np.tile(np.arange(self._width) >= newest, len(self._block["last"]))
        for name, value in (("reward", 0), ("discount", 0), ("last", True)):
            unrolls.rows[name][padding] = value
        taken = min(max(newest - cut.before, 0), cut.length)
        for column in self._block.values():
            column[:, : self._filled - taken] = column[:, taken : self._filled]
        self._filled -= taken
        return unrolls

    def drain(self) -> Chunks | None:
        """Cut the unfinished unrolls short, unless they have no step but the one to bootstrap from."""
        return self.take_short() if self._filled > self._cut.before + 1 else None


class EpisodeChunker:
    """Cuts one chunk per whole episode. With `pieces`, an episode that is too long for that gives several.

    Each row is held as one record, compressed if it is large, so that one long episode costs no more than its own rows.
    """

    def __init__(self, longest: int, pieces: bool = False) -> None:
        self._longest = longest
        self._pieces = pieces
        self._episodes: list[list[bytes]] = []  # each environment's records
        self._ready: deque[Chunks] = deque()

    @property
    def full(self) -> bool:
        return bool(self._ready)

    def append(self, row: Mapping[str, Array], copies: Array | None = None) -> None:
        """Buffer a row of each environment, or only of the indices `copies`."""
        if not self._episodes:
            self._episodes = [[] for _ in row["last"]]
            self._record = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in row.items()])
            self._compressed = self._record.itemsize >= COMPRESSED_ROW_BYTES
        records = np.empty(len(self._episodes), self._record)
        for name, values in row.items():
            records[name] = values
        ended = []
        chosen = np.arange(len(records)) if copies is None else copies
        encoded, is_last = self._encode(records[chosen]), row["last"][chosen].tolist()
        for index, record, last in zip(chosen.tolist(), encoded, is_last, strict=True):
            episode = self._episodes[index]
            if last:
                ended.append([*episode, record])
                self._episodes[index] = []
            elif len(episode) < self._longest:
                episode.append(record)
            else:
                ended.append([*episode, self._as_last(records[index : index + 1])])
                self._episodes[index] = [record]
        while ended:
            size = np.cumsum([len(episode) for episode in ended]) * self._record.itemsize
            count = max(1, int(size.searchsorted(MESSAGE_BYTES, "right")))
            self._ready.append(self._chunks(ended[:count]))
            ended = ended[count:]

    def _encode(self, records: Array) -> list[bytes]:
        data, size = records.tobytes(), self._record.itemsize
        plain = [data[start : start + size] for start in range(0, len(data), size)]
        return [lz4.block.compress(record) for record in plain] if self._compressed else plain

    def _as_last(self, record: Array) -> bytes:
        """The row that ends a piece: the next piece's first, [1], without what followed its observation."""
        if not self._pieces:
            raise InputError(f"an episode is longer than the {self._longest:,} steps that the settings allow")
        final = record.copy()
        final["action"] = final["reward"] = final["discount"] = 0
        final["last"] = True
        return self._encode(final)[0]

    def _chunks(self, episodes: list[list[bytes]]) -> Chunks:
        encoded = chain.from_iterable(episodes)
        records = np.frombuffer(
            b"".join(map(lz4.block.decompress, encoded) if self._compressed else encoded), self._record
        )
        rows = {name: records[name].copy() for name in self._record.names or ()}
        return Chunks(rows, np.array([len(episode) for episode in episodes]), ~rows["last"])

    def take(self) -> Chunks | None:
        return self._ready.popleft()

    def drain(self) -> Chunks | None:
        """Drop the unfinished episodes, because they have no outcome to learn from."""
        return None


def divided(played: Chunks, most_items: int) -> Iterator[Chunks]:
    """Split chunks into groups that each fit one message and hold at most `most_items`. A chunk is never split."""
    assert played.lengths is not None and played.item is not None
    row_bytes = sum(column[0].nbytes for column in played.rows.values())
    most_rows = min(BLOCK_ROWS, BLOCK_BYTES // row_bytes)
    if len(played.item) <= most_rows and played.items <= most_items:
        yield played
        return
    # [chunks + 1]: the number of rows, and of items, before each chunk, followed by the total.
    rows = np.append(0, played.lengths.cumsum())
    items = np.append(0, played.item.cumsum())[rows]
    first = 0
    while first < len(played.lengths):
        by_rows = rows.searchsorted(rows[first] + most_rows, "right") - 1
        by_items = items.searchsorted(items[first] + most_items, "right") - 1
        stop = max(first + 1, int(min(by_rows, by_items)))
        span = slice(rows[first], rows[stop])
        columns = {name: column[span] for name, column in played.rows.items()}
        yield Chunks(columns, played.lengths[first:stop], played.item[span])
        first = stop


def chunker_for(cut: Cut) -> Chunker | EpisodeChunker:
    if cut.whole:
        return EpisodeChunker(cut.length, cut.pieces)
    if cut.unroll:
        return UnrollChunker(cut)
    return Chunker(cut)
