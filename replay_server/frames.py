"""Storage for a field of images or sets, whose frames stay lz4-compressed until the learner has them."""

import numba
import numpy as np

from protocol.transport.packing import Array, join_lz4
from replay_server.ring import Ring


class FrameStore:
    """The compressed frames of one field: a ring of bytes, and each row's start and size in it, by row id."""

    def __init__(self, first_row: int) -> None:
        self._rows = Ring(first_row)
        self._bytes = Ring()

    def append(self, sizes: Array, blocks: Array, fill: float) -> None:
        """Add frames. sizes: [rows]. blocks: their bytes, end to end. `fill` is as for `Ring.append`."""
        starts = self._bytes.stop + np.cumsum(sizes) - sizes
        self._rows.append({"start": starts, "size": sizes.astype(np.int32)}, fill)
        self._bytes.append({"data": blocks}, fill)

    def evict_before(self, row: int) -> None:
        self._rows.first = row
        self._bytes.first = self._rows.at("start", row) if len(self._rows) else self._bytes.stop

    def gather(self, rows: Array) -> Array:
        """These rows in the `lz4` encoding. Frame stacks overlap, so each distinct frame is included only once."""
        distinct, index = np.unique(rows, return_inverse=True)
        sizes = self._rows.take("size", distinct)
        starts = self._bytes.slots(self._rows.take("start", distinct))
        return join_lz4(sizes, index, _copy_spans(self._bytes.columns["data"], starts, sizes))


@numba.njit(cache=True)
def _copy_spans(ring: Array, starts: Array, sizes: Array) -> Array:
    """Concatenate spans of a byte ring, any of which may wrap around its end. starts, sizes: [spans]."""
    out = np.empty(sizes.sum(), np.uint8)
    position = 0
    for span in range(len(starts)):
        head = ring[starts[span] : starts[span] + sizes[span]]
        for part in (head, ring[: sizes[span] - len(head)]):
            target = out[position : position + len(part)]
            for byte in range(len(part)):
                target[byte] = part[byte]
            position += len(part)
    return out
