"""Cuts the rows of environments that each step at their own pace, with one of `chunker`'s chunkers for each."""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from actors.chunker import UnrollChunker, chunker_for
from protocol.interfaces.task import Cut
from protocol.tables import Chunks
from protocol.transport.packing import Array


def joined(parts: Sequence[Chunks]) -> Chunks:
    """Played chunks, one after another."""
    rows = {name: np.concatenate([part.rows[name] for part in parts]) for name in parts[0].rows}
    lengths = np.concatenate([part.lengths for part in parts if part.lengths is not None])
    return Chunks(rows, lengths, np.concatenate([part.item for part in parts if part.item is not None]))


class PacedChunker:
    """Gives each environment's chunks as soon as they are complete."""

    def __init__(self, cut: Cut, count: int) -> None:
        self._chunkers = [chunker_for(cut) for _ in range(count)]
        self._ready: deque[Chunks | None] = deque()

    @property
    def full(self) -> bool:
        return bool(self._ready)

    def append(self, index: int, row: Mapping[str, Array]) -> None:
        """Buffer one step of one environment: [1, ...] for each column."""
        chunker = self._chunkers[index]
        chunker.append(row)
        while chunker.full:
            self._ready.append(chunker.take())

    def take(self) -> Chunks | None:
        return self._ready.popleft()

    def drain(self) -> Chunks | None:
        parts = [chunks for chunker in self._chunkers if (chunks := chunker.drain()) is not None]
        return joined(parts) if parts else None


class PacedUnrolls:
    """Gives one unroll of every environment as soon as any has a whole one, for an algorithm with a `max_lag`.

    A slow environment's unroll is cut short. To wait for it would hold up the learner, and to let it come late would
    break the bound, or drop just the slow episodes.
    """

    def __init__(self, cut: Cut, count: int) -> None:
        self._chunkers = [UnrollChunker(cut) for _ in range(count)]
        self.full = False
        self._begun = False  # whether the current unrolls have a new row
        self.version: int | None = None  # of the weights that began the current unrolls

    def append(self, index: int, row: Mapping[str, Array]) -> None:
        """Buffer one step of one environment: [1, ...] for each column."""
        self._chunkers[index].append(row)
        self._begun = True
        self.full |= self._chunkers[index].full

    def take(self) -> Chunks:
        parts = [chunker.take_short() for chunker in self._chunkers]
        some = next(part for part in parts if part is not None)
        unrolls = joined([_padding(some) if part is None else part for part in parts])
        unrolls.rows["version"][:] = self.version
        self.full = self._begun = False
        self.version = None
        return unrolls

    def drain(self) -> Chunks | None:
        return self.take() if self._begun else None


def _padding(like: Chunks) -> Chunks:
    """An unroll without a step, for an environment that has yet to make its first."""
    zeros = {name: np.zeros_like(like.rows[name]) for name in ("reward", "discount")}
    return Chunks(like.rows | zeros | {"last": np.ones_like(like.rows["last"])}, like.lengths, like.item)
