"""Cuts the rows of a batched simulator, in which a copy that is reset within a step gives two rows in that step.

These are `chunker`'s chunkers with a fill level for each copy. They take whole columns, as there may be thousands.
"""

from collections.abc import Mapping

import numpy as np

from actors.chunker import Chunker, EpisodeChunker, UnrollChunker
from actors.paced_chunker import joined
from protocol.interfaces.task import Cut
from protocol.tables import Chunks
from protocol.transport.packing import Array

SPARE_ROWS = 2  # by which a copy may pass a full block before `take` is called


class UnevenChunker:
    """Cuts each copy's block when that is full, so the chunks are those that the copy would give alone."""

    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self._width = cut.before + cut.length + cut.after
        self._block: dict[str, Array] = {}
        self._filled = np.zeros(0, np.int64)

    @property
    def full(self) -> bool:
        return bool((self._filled >= self._width).any())

    def append(self, row: Mapping[str, Array], copies: Array | None = None) -> None:
        """Buffer a row of each copy, or only of the indices `copies`. Each column is [all copies, ...]."""
        if not self._block:
            for name, values in row.items():
                shape = (len(values), self._width + SPARE_ROWS, *values.shape[1:])
                self._block[name] = np.zeros(shape, values.dtype)
            self._block["last"][:, : self._cut.before] = True  # as if an episode had ended before the first
            self._filled = np.full(len(row["last"]), self._cut.before)
        chosen = np.arange(len(self._filled)) if copies is None else copies
        places = self._filled[chosen]
        for name, values in row.items():
            self._block[name][chosen, places] = values if copies is None else values[copies]
        self._filled[chosen] += 1

    def take(self) -> Chunks | None:
        copies = np.flatnonzero(self._filled >= self._width)
        chunks = self._chunker(copies, self._width).take()
        self._drop(copies, np.full(len(copies), self._cut.length))
        return chunks

    def drain(self) -> Chunks | None:
        levels = np.unique(self._filled).tolist()
        parts = [self._chunker(np.flatnonzero(self._filled == level), level).drain() for level in levels]
        return joined(kept) if (kept := [part for part in parts if part is not None]) else None

    def _chunker(self, copies: Array, filled: int) -> Chunker:
        block = {name: column[copies, : self._width] for name, column in self._block.items()}
        return (UnrollChunker if self._cut.unroll else Chunker)(self._cut, block, filled)

    def _drop(self, copies: Array, counts: Array) -> None:
        """Remove the oldest `counts` rows of each of `copies`."""
        self._filled[copies] -= counts
        kept = np.arange(self._filled[copies].max())
        places = np.minimum(counts[:, None] + kept, self._width + SPARE_ROWS - 1)
        for column in self._block.values():
            column[copies, : len(kept)] = column[copies[:, None], places]


class UnevenUnrolls(UnevenChunker):
    """Gives an unroll of every copy once any has a whole one, as a reservation under `max_lag` needs.

    The others are a few rows short. Each is filled as `UnrollChunker.take_short` does it, and no step is lost.
    """

    _version: int | None = None  # of the weights that began the current unrolls

    @property
    def full(self) -> bool:
        return self._version is not None and super().full

    def append(self, row: Mapping[str, Array], copies: Array | None = None) -> None:
        if self._version is None:
            self._version = int(row["version"][0])
        super().append(row, copies)

    def take(self) -> Chunks:
        cut, copies = self._cut, np.arange(len(self._filled))
        newest = self._filled[:, None] - 1
        places = np.minimum(np.arange(self._width), newest)
        block = {name: column[copies[:, None], places] for name, column in self._block.items()}
        padding = (places == newest) & (newest < self._width - 1)
        for name, value in (("reward", 0), ("discount", 0), ("last", True)):
            block[name][padding] = value
        block["version"][:] = self._version
        taken = np.clip(newest[:, 0] - cut.before, 0, cut.length)
        # A copy that is ahead does not begin its next unroll with a `last` row, or it would stay ahead for ever.
        taken += self._block["last"][copies, cut.before + taken] & (newest[:, 0] > cut.before + taken)
        self._drop(copies, taken)
        self._version = None
        unrolls = UnrollChunker(cut, block, self._width).take()
        assert unrolls
        return unrolls

    def drain(self) -> Chunks | None:
        return None if self._version is None else self.take()


def uneven_chunker_for(cut: Cut, bounded: bool) -> UnevenChunker | EpisodeChunker:
    """`bounded` says whether the algorithm has a `max_lag`."""
    if cut.whole:
        return EpisodeChunker(cut.length, cut.pieces)
    return UnevenUnrolls(cut) if bounded else UnevenChunker(cut)
