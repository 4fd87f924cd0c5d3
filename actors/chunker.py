"""Cuts the rows of many environments into chunks that are complete in themselves."""

from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np

from protocol.errors import InputError
from protocol.tables import Chunks
from protocol.task import Cut
from protocol.transport.packing import Array

# Episodes that end together are divided over messages of about this size.
MESSAGE_BYTES = 2**25
# A block is divided above half of what the server takes at once, which leaves room for what `record` adds.
BLOCK_BYTES, BLOCK_ROWS = 2**27, 2**21


class Chunker:
    """Rows wait in a block of [environments, before + length + after], which is cut all at once."""

    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self._width = cut.before + cut.length + cut.after
        self._block: dict[str, Array] = {}
        self._filled = cut.before

    @property
    def full(self) -> bool:
        return self._filled == self._width

    def append(self, row: Mapping[str, Array]) -> None:
        """One step: [environments, ...] for each column."""
        if not self._block:
            for name, values in row.items():
                self._block[name] = np.zeros((len(values), self._width, *values.shape[1:]), values.dtype)
            self._block["last"][:, : self._cut.before] = True  # as if an episode had ended before the first
        for name, values in row.items():
            self._block[name][:, self._filled] = values
        self._filled += 1

    def take(self) -> Chunks | None:
        """The chunks of a full block. Its end stays, as the start of the next."""
        cut = self._cut
        chunks = self._cut_block()
        self._filled = cut.before + cut.after
        for column in self._block.values():
            column[:, : self._filled] = column[:, cut.length :]
        return chunks

    def _cut_block(self) -> Chunks | None:
        return self._chunks(~self._block["last"] & (np.arange(self._width) < self._cut.before + self._cut.length))

    def drain(self) -> Chunks | None:
        """When play ends: every row whose context is there, or whose episode is over."""
        if not self._block:
            return None
        last = self._block["last"][:, : self._filled]
        over = np.logical_or.accumulate(last[:, ::-1], axis=1)[:, ::-1]
        return self._chunks(~last & (over | (np.arange(self._filled) < self._filled - self._cut.after)))

    def _chunks(self, item: Array) -> Chunks | None:
        """item: [environments, filled]. A chunk is one environment's rows of one episode."""
        item[:, : self._cut.before] = False  # they were items of the previous block
        if not item.any():
            return None
        begins = np.ones_like(item)
        begins[:, 1:] = self._block["last"][:, : self._filled - 1]
        piece = np.cumsum(begins).reshape(item.shape) - 1
        wanted = np.bincount(piece.ravel(), weights=item.ravel()) > 0
        kept = wanted[piece]
        rows = {name: column[:, : self._filled][kept] for name, column in self._block.items()}
        return Chunks(rows, np.bincount(piece.ravel())[wanted], item[kept])


class UnrollChunker(Chunker):
    """Each environment's row of the block is one chunk, whatever episodes end in it."""

    def _cut_block(self) -> Chunks:
        count = len(self._block["last"])
        rows = {name: column.copy().reshape(-1, *column.shape[2:]) for name, column in self._block.items()}
        return Chunks(rows, np.full(count, self._width), np.tile(np.arange(self._width) == self._cut.before, count))

    def drain(self) -> None:
        """A batch has no place for a short unroll."""


class EpisodeChunker:
    """Holds each environment's rows until its episode ends. The block widens to the longest episode so far."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._block: dict[str, Array] = {}
        self._ready: deque[Chunks] = deque()

    @property
    def full(self) -> bool:
        return bool(self._ready)

    def append(self, row: Mapping[str, Array]) -> None:
        if not self._block:
            self._block = {name: values[:, None].copy() for name, values in row.items()}
            self._filled = np.zeros(len(row["last"]), np.int64)
        if self._filled.max() > self._longest:
            raise InputError(f"an episode is longer than the {self._longest:,} steps that the settings allow")
        if self._filled.max() == self._block["last"].shape[1]:
            self._block = {name: np.concatenate([column, column], axis=1) for name, column in self._block.items()}
        for name, values in row.items():
            self._block[name][np.arange(len(values)), self._filled] = values
        self._filled += 1
        ended = np.flatnonzero(row["last"])
        if len(ended):
            size = self._filled[ended].sum() * sum(values[0].nbytes for values in row.values())
            self._ready += map(self._episodes, np.array_split(ended, min(len(ended), 1 + size // MESSAGE_BYTES)))
            self._filled[ended] = 0

    def _episodes(self, environments: Array) -> Chunks:
        lengths = self._filled[environments]
        which, step = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        rows = {name: column[environments[which], step] for name, column in self._block.items()}
        return Chunks(rows, lengths, ~rows["last"])

    def take(self) -> Chunks | None:
        return self._ready.popleft()

    def drain(self) -> Chunks | None:
        """An unfinished episode has no outcome to learn from."""
        return None


def divided(played: Chunks, most_items: int) -> Iterator[Chunks]:
    """A cutter's chunks, in groups that each fit a message and hold at most `most_items`. A chunk is never split."""
    assert played.lengths is not None and played.item is not None
    row_bytes = sum(column[0].nbytes for column in played.rows.values())
    most_rows = min(BLOCK_ROWS, BLOCK_BYTES // row_bytes)
    if len(played.item) <= most_rows and played.items <= most_items:
        yield played
        return
    # The rows and the items before each chunk, and after the last.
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
    return EpisodeChunker(cut.length) if cut.whole else UnrollChunker(cut) if cut.unroll else Chunker(cut)
