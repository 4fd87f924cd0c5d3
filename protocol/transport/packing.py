"""Compact forms of an array, the same in memory, on the wire and in the journal.

`bits` holds eight booleans in a byte. `lz4` holds each distinct frame once, compressed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import lz4.block
import numpy as np
from numpy.typing import NDArray

from protocol.errors import InputError

Array = NDArray[Any]
Encoding = Literal["raw", "bits", "lz4"]


@dataclass(frozen=True, slots=True)
class Packed:
    """An encoded array. Its first `lead` axes count frames, and the others are the shape of one frame.

    A frame is the unit that is encoded: one row's value, such as an image or a mask.
    """

    encoding: Encoding
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    lead: int
    data: Array  # flat uint8

    @property
    def frames(self) -> int:
        return math.prod(self.shape[: self.lead])

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape[self.lead :]) * self.dtype.itemsize


Column = Array | Packed


def encoding_for(dtype: np.dtype[Any], shape: tuple[int, ...], compressed: bool = False) -> Encoding:
    """How a field whose rows have this dtype and shape is stored. `compressed` is the field's."""
    if compressed:
        return "lz4"
    if dtype == np.bool_ and math.prod(shape) >= 64:
        return "bits"
    if dtype == np.uint8 and math.prod(shape) >= 2048:
        return "lz4"
    return "raw"


def pack(rows: Array, compressed: bool = False) -> Column:
    """Encode [rows, ...] as a table stores it. An array that is stored raw is returned as it is."""
    encoding = encoding_for(rows.dtype, rows.shape[1:], compressed)
    if encoding == "raw" or not len(rows):
        return rows
    frames = np.ascontiguousarray(rows).reshape(len(rows), -1)
    if encoding == "bits":
        return Packed("bits", rows.dtype, rows.shape, 1, np.packbits(frames, axis=1).ravel())
    blocks = [lz4.block.compress(frame, store_size=False) for frame in frames]
    sizes = np.array([len(block) for block in blocks])
    data = join_lz4(sizes, np.arange(len(rows)), np.frombuffer(b"".join(blocks), np.uint8))
    return Packed("lz4", rows.dtype, rows.shape, 1, data)


def stored_bytes(rows: Array, compressed: bool = False) -> int:
    """The mean size in bytes of one of these rows, once packed."""
    stored = pack(rows, compressed)
    return int((stored.data if isinstance(stored, Packed) else stored).nbytes // len(rows))


def unpack(column: Column) -> Array:
    """Decode a column into a plain array. Raises InputError if its lz4 data is corrupt."""
    if not isinstance(column, Packed):
        return column
    if column.encoding == "bits":
        packed = column.data.reshape(column.frames, -1)
        return np.unpackbits(packed, axis=1, count=column.frame_bytes).view(np.bool_).reshape(column.shape)
    return _unpack_lz4(column)


def _unpack_lz4(column: Packed) -> Array:
    """Decode each block once, and copy it to its frames while it is in the cache."""
    sizes, index, blocks = split_lz4(column)
    size = column.frame_bytes
    source = blocks.data
    bounds = [0, *np.cumsum(sizes).tolist()]
    unpacked = np.empty(column.frames * size, np.uint8)
    target = unpacked.data
    order = np.argsort(index)
    decoded, frame = -1, b""
    try:
        for block, start in zip(index[order].tolist(), (order * size).tolist(), strict=True):
            if block != decoded:
                decoded, frame = block, lz4.block.decompress(source[bounds[block] : bounds[block + 1]], size)
            target[start : start + size] = frame
    except lz4.block.LZ4BlockError:
        raise InputError("an lz4 block is corrupt") from None
    except ValueError:
        raise InputError(f"an lz4 block does not hold a frame of {size} bytes") from None
    return unpacked.view(column.dtype).reshape(column.shape)


def concatenate(columns: Sequence[Column], order: Array) -> Column:
    """Join columns of one encoding along their first axis, and put that in this `order`, without decoding them."""
    first = columns[0]
    if not isinstance(first, Packed):
        return np.concatenate([unpack(column) for column in columns]).take(order, axis=0)
    packed = [column for column in columns if isinstance(column, Packed)]
    if first.encoding == "bits":
        data = np.concatenate([column.data for column in packed]).reshape(len(order), -1).take(order, axis=0).ravel()
    else:
        sizes, indices, blocks = zip(*map(split_lz4, packed), strict=True)
        offsets = np.cumsum([0, *map(len, sizes)])
        index = np.concatenate([own + offset for own, offset in zip(indices, offsets, strict=False)])
        data = join_lz4(np.concatenate(sizes), index.reshape(len(order), -1)[order], np.concatenate(blocks))
    return Packed(first.encoding, first.dtype, (len(order), *first.shape[1:]), first.lead, data)


def join_lz4(sizes: Array, index: Array, blocks: Array) -> Array:
    """The bytes of the `lz4` encoding: the count of blocks, their sizes, each frame's block, and the blocks.

    sizes: [blocks]. index: [frames], block numbers. blocks: their bytes, end to end.
    """
    numbers = np.concatenate([[len(sizes)], sizes, index.ravel()]).astype("<u4")
    return np.concatenate([numbers.view(np.uint8), blocks])


def split_lz4(column: Packed) -> tuple[Array, Array, Array]:
    """The inverse of `join_lz4`: returns `sizes`, `index` and `blocks`, checked against each other."""
    count = int.from_bytes(column.data[:4].tobytes(), "little")
    start = 4 * (1 + count + column.frames)
    if count > column.frames or len(column.data) < start:
        raise InputError("the lz4 data is truncated")
    numbers = column.data[4:start].view("<u4").astype(np.int64)
    sizes, index = numbers[:count], numbers[count:]
    blocks = column.data[start:]
    if sizes.sum() != len(blocks) or (index >= count).any():
        raise InputError("the lz4 data does not match its list of blocks")
    return sizes, index, blocks
