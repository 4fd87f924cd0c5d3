"""Messages in a file, framed so that a torn write can be told from damage.

A record is: the payload's size (u64), the CRC-32 of that size, the payload, the CRC-32 of the payload.
A payload is: the number of frames (u32), their sizes (u64), the frames. All little-endian.
"""

import struct
import zlib
from collections.abc import Iterator
from itertools import accumulate, pairwise
from pathlib import Path

from protocol.errors import InputError
from protocol.transport.wire import Frames

_HEAD = struct.Struct("<QI")


class TornError(InputError):
    """The file ends inside a record, which starts at `offset`."""

    def __init__(self, path: Path, offset: int) -> None:
        super().__init__(f"{path}: is damaged: it ends inside the record at byte {offset:,}")
        self.offset = offset


def encode_record(frames: Frames) -> bytes:
    """A message's frames as one record, with its checksums."""
    payload = b"".join([struct.pack(f"<I{len(frames)}Q", len(frames), *map(len, frames)), *frames])
    head = _HEAD.pack(len(payload), zlib.crc32(struct.pack("<Q", len(payload))))
    return b"".join([head, payload, struct.pack("<I", zlib.crc32(payload))])


def read_records(path: Path) -> Iterator[Frames]:
    """The frames of each record in a file. Raises TornError at an incomplete end, and InputError at damage."""
    data = path.read_bytes()
    offset = 0
    view = memoryview(data)
    while offset < len(data):
        start = offset + _HEAD.size
        if start > len(data):
            raise TornError(path, offset)
        size, crc = _HEAD.unpack_from(data, offset)
        if crc != zlib.crc32(view[offset : offset + 8]):
            raise _checksum_error(path, data, offset, checksum_at=offset + 8)
        stop = start + size
        if stop + 4 > len(data):
            raise TornError(path, offset)
        if struct.unpack_from("<I", data, stop)[0] != zlib.crc32(view[start:stop]):
            raise _checksum_error(path, data, offset, checksum_at=stop)
        (count,) = struct.unpack_from("<I", data, start)
        bounds = accumulate(struct.unpack_from(f"<{count}Q", data, start + 4), initial=start + 4 + 8 * count)
        yield [data[first:last] for first, last in pairwise(bounds)]
        offset = stop + 4


def _checksum_error(path: Path, data: bytes, offset: int, checksum_at: int) -> InputError:
    # After a power cut a file can have its new length, with zeros for what never reached the disk.
    if len(data.rstrip(b"\0")) <= checksum_at:
        return TornError(path, offset)
    return InputError(f"{path}: is damaged: the record at byte {offset:,} fails its checksum")
