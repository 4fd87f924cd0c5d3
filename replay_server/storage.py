"""A table's contents: rings of rows, items and chunks, and bulk reads from them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from protocol.tables import MAX_HISTORY, Field, Window
from protocol.transport.packing import Array, Column, Packed, encoding_for, split_lz4
from replay_server.ring import Ring
from replay_server.validation import ValidChunks

if TYPE_CHECKING:
    from replay_server.frames import FrameStore


class Position(Struct, frozen=True):
    """The ids that the next row and the next item get."""

    row: int = 0
    item: int = 0


class Storage:
    """Ring buffers of a table's rows, items and chunks. Each item points to its row and its chunk."""

    def __init__(self, fields: dict[str, Field], start: Position) -> None:
        self.fields = fields
        self.rows = Ring(start.row)  # the fields, and `depth`: how far back a history may reach
        self.items = Ring(start.item)  # `row`, `chunk`, `priority`
        self.chunks = Ring()  # per-chunk fields, and where each starts and stops
        self._frames: dict[str, FrameStore] = {}
        self._bytes_added = self._bytes_evicted = 0

    @property
    def position(self) -> Position:
        return Position(self.rows.stop, self.items.stop)

    @property
    def nbytes(self) -> int:
        return self._bytes_added - self._bytes_evicted

    @property
    def item_bytes(self) -> float:
        """The mean memory of an item in the stored chunks, of which there must be one."""
        return self.nbytes / (self.items.stop - self.chunks.at("item_start", self.chunks.first))

    def append(self, incoming: ValidChunks, fill: float) -> None:
        """Append validated chunks, and evict nothing. `fill` is as for `Ring.append`."""
        self.fields = incoming.fields
        stops = np.cumsum(incoming.lengths)
        rows = {"depth": _depths(incoming, stops)}
        chunks = {
            "row_start": self.rows.stop + stops - incoming.lengths,
            "row_stop": self.rows.stop + stops,
            "item_start": self.items.stop + np.cumsum(incoming.items) - incoming.items,
            "item_stop": self.items.stop + np.cumsum(incoming.items),
            "byte_stop": self._bytes_added + np.cumsum(incoming.nbytes),
        }
        for name, column in incoming.columns.items():
            if not isinstance(column, Packed):
                (chunks if self.fields[name].per_chunk else rows)[column_key(name)] = column
            elif column.encoding == "bits":
                rows[column_key(name)] = column.data.reshape(column.frames, -1)
            else:
                from replay_server.frames import FrameStore  # numba is slow to import, and most tables do without it

                sizes, _, blocks = split_lz4(column)
                self._frames.setdefault(name, FrameStore(self.rows.stop)).append(sizes, blocks, fill)
        items = {
            "row": self.rows.stop + np.flatnonzero(incoming.item),
            "chunk": self.chunks.stop + np.repeat(np.arange(len(stops)), incoming.items),
            "priority": incoming.priority[incoming.item],
        }
        self.rows.append(rows, fill)
        self.items.append(items, fill)
        self.chunks.append(chunks, fill)
        self._bytes_added = int(chunks["byte_stop"][-1])

    def shrink(self, max_items: int, max_bytes: int) -> None:
        """Evict the oldest whole chunks until both limits hold. A byte limit of 0 is none."""
        if len(self.items) > max_items:
            self._evict_through(self.chunks.search("item_stop", self.items.stop - max_items))
        if 0 < max_bytes < self.nbytes:
            self._evict_through(self.chunks.search("byte_stop", self._bytes_added - max_bytes))

    def evict_items_before(self, item: int) -> None:
        """Evict the items older than this one. A chunk's rows stay until the last of its items goes."""
        self.items.first = max(self.items.first, item)
        kept = self.chunks.search("item_stop", item + 1)
        if kept > self.chunks.first:
            self._evict_through(kept - 1)

    def _evict_through(self, chunk: int) -> None:
        self.rows.first = self.chunks.at("row_stop", chunk)
        self.items.first = max(self.items.first, self.chunks.at("item_stop", chunk))
        self._bytes_evicted = self.chunks.at("byte_stop", chunk)
        self.chunks.first = chunk + 1
        for store in self._frames.values():
            store.evict_before(self.rows.first)

    def read(self, items: Array, windows: Mapping[str, Window]) -> dict[str, Column]:
        """Each field's window around each item, as the reply to SAMPLE names them.

        items: [batch]. Returns `data/NAME`: [batch, offsets, history, ...], and `mask/NAME`: [batch, offsets].
        """
        chunks = items[:0]
        # In a large table each column costs a cache miss for every item, so this one is read only if it is used.
        if any(window.offsets is not None or self.fields[name].per_chunk for name, window in windows.items()):
            chunks = self.items.take("chunk", items)
        return self._read(self.items.take("row", items), chunks, chunks, windows)

    def read_chunks(self, chunks: Array, lengths: Array, windows: Mapping[str, Window]) -> dict[str, Column]:
        """As `read`, for every row of these chunks, laid end to end. A per-chunk field has one value for each chunk."""
        starts = self.chunks.take("row_start", chunks) - (np.cumsum(lengths) - lengths)
        return self._read(np.arange(lengths.sum()) + starts.repeat(lengths), chunks.repeat(lengths), chunks, windows)

    def _read(self, own_rows: Array, owners: Array, chunks: Array, windows: Mapping[str, Window]) -> dict[str, Column]:
        """Read windows around `own_rows`, which lie in the chunks `owners`, and the per-chunk fields of `chunks`."""
        located: dict[Window, tuple[Array, Array, Array | None]] = {}
        arrays: dict[str, Column] = {}
        for name, window in windows.items():
            if self.fields[name].per_chunk:
                arrays[f"data/{name}"] = self.chunks.take(column_key(name), chunks)
                continue
            if window not in located:
                rows, mask = self._locate(own_rows, owners, window)
                located[window] = rows, self.rows.slots(rows), mask
            rows, slots, mask = located[window]
            arrays[f"data/{name}"] = self._gather(name, rows, slots)
            if mask is not None:
                arrays[f"mask/{name}"] = mask
        return arrays

    def _locate(self, rows: Array, chunks: Array, window: Window) -> tuple[Array, Array | None]:
        """The rows that a window reads, [batch, offsets, history], and its mask, [batch, offsets] or None.

        rows, chunks: [batch]. The mask is False where an offset was clipped to its chunk.
        """
        mask = None
        if window.offsets is not None:
            wanted = rows[:, None] + np.array(window.offsets)
            start, stop = (self.chunks.take(bound, chunks)[:, None] for bound in ("row_start", "row_stop"))
            rows = np.minimum(np.maximum(wanted, start), stop - 1)
            mask = rows == wanted if window.mask else None
        if window.history is not None:
            # Step back from the clipped offset. Otherwise a stack past a truncation would hold the final frame twice.
            back = np.arange(window.history - 1, -1, -1)
            rows = rows[..., None] - np.minimum(back, self.rows.take("depth", rows)[..., None])
        return rows, mask

    def _gather(self, name: str, rows: Array, slots: Array) -> Column:
        """A field's values at these rows, which lie in these slots. They stay packed if it is stored so."""
        field = self.fields[name]
        dtype = np.dtype(field.dtype)
        if not rows.size:  # a rank's share of a sweep's last batch
            return np.zeros((*rows.shape, *field.shape), dtype)
        encoding = encoding_for(dtype, field.shape, field.compressed)
        if encoding == "lz4":
            data = self._frames[name].gather(rows)
        else:
            data = self.rows.columns[column_key(name)].take(slots, axis=0)
        if encoding == "raw":
            return data
        return Packed(encoding, dtype, (*rows.shape, *field.shape), rows.ndim, data.ravel())


def column_key(field: str) -> str:
    """A field's column name in a ring. The prefix keeps it from colliding with the ring's own, such as `depth`."""
    return f"field/{field}"


def _depths(incoming: ValidChunks, stops: Array) -> Array:
    """How many earlier rows each row has in its own chunk and episode: [rows]. stops: [chunks], where each ends."""
    index = np.arange(stops[-1])
    begins = np.zeros(len(index), np.bool_)
    begins[stops[:-1]] = True
    if incoming.fields.get("last") == Field("bool"):
        begins[1:] |= np.asarray(incoming.columns["last"])[:-1]
    depths: Array = index - np.maximum.accumulate(index * begins)
    return np.minimum(depths, MAX_HISTORY - 1).astype(np.uint8)
