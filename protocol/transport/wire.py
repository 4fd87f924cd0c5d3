"""The wire format: a message is one msgpack header frame, then one frame for each array. Nothing is pickled."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar, get_args

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from protocol.errors import InputError
from protocol.tables import Dtype, Shape
from protocol.transport.packing import Column, Encoding, Packed

T = TypeVar("T")
Frames = Sequence[bytes | memoryview]
# A memoryview stands for a uint8 vector that will never change, and is sent without a copy.
Arrays = Mapping[str, Column | memoryview]

VERSION = 1
MAX_MESSAGE_BYTES = 256 * 2**20  # as sent, and with every array unpacked
MAX_HEADER_BYTES = 4 * 2**20
MAX_ARRAYS = 1024
MAX_OUTSTANDING = 64  # unanswered requests of one client

_DTYPES: dict[str, np.dtype[np.generic]] = {name: np.dtype(name) for name in get_args(Dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class ArrayHeader(Struct, omit_defaults=True):
    """Describes the array in one frame. `encoding` and `lead` are as in `Packed`."""

    name: Annotated[str, Meta(max_length=256)]
    dtype: str
    shape: Shape
    encoding: Encoding = "raw"
    lead: Annotated[int, Meta(ge=1)] = 1


class Header(Struct, omit_defaults=True):
    """A message's first frame. docs/protocol.md describes each key."""

    version: int
    id: Annotated[int, Meta(ge=0)] = 0
    instruction: str = ""
    client: Annotated[str, Meta(max_length=64)] = ""
    epoch: int = 0
    weights_version: int = 0
    lent: bool = False  # the reply holds queue items, which its client must settle
    shards: Annotated[int, Meta(ge=0, le=2**16)] = 0  # how many the client divides this kind of request among
    body: Raw = Raw(b"\x80")  # an empty msgpack map
    arrays: list[ArrayHeader] = []


@dataclass(slots=True)
class Message:
    header: Header
    arrays: dict[str, Column]

    def body(self, kind: type[T]) -> T:
        """Decode the body, and check it against the type `kind`."""
        try:
            return msgspec.msgpack.decode(self.header.body, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"bad {self.header.instruction} body: {error}") from None


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Header).decode


def encode(header: Header, body: object, arrays: Arrays) -> list[bytes | memoryview]:
    """Fill in the body and the array descriptions of `header`, and return the message's frames."""
    header.body = Raw(_encode(body))
    header.arrays = [_describe(name, column) for name, column in arrays.items()]
    return [_encode(header), *map(_frame, arrays.values())]


def encode_header(header: Header) -> bytes:
    return _encode(header)


def _frame(column: Column | memoryview) -> bytes | memoryview:
    if isinstance(column, memoryview):
        return column
    # A copy, because ZeroMQ sends later, and a retry later still, when the array may have changed.
    return (column.data if isinstance(column, Packed) else column).tobytes()


def dtype_name(name: str, dtype: np.dtype[np.generic]) -> str:
    """The wire's name for a dtype. If it has none, the error names the array `name`."""
    if dtype not in _NAMES:
        raise InputError(f"{name!r} has dtype {dtype}. Use one of: {', '.join(_DTYPES)}")
    return _NAMES[dtype]


def _describe(name: str, column: Column | memoryview) -> ArrayHeader:
    if isinstance(column, memoryview):
        return ArrayHeader(name, "uint8", (len(column),))
    if isinstance(column, Packed):
        return ArrayHeader(name, dtype_name(name, column.dtype), column.shape, column.encoding, column.lead)
    return ArrayHeader(name, dtype_name(name, column.dtype), column.shape)


def check_size(size: int, what: str = "the message") -> None:
    if size > MAX_MESSAGE_BYTES:
        raise InputError(f"{what} has {size:,} bytes, past the size limit of {MAX_MESSAGE_BYTES:,}")


def decode_header(frames: Frames, max_arrays: int = MAX_ARRAYS) -> Header:
    if len(frames[0]) > MAX_HEADER_BYTES:
        raise InputError(f"the header is past the size limit of {MAX_HEADER_BYTES:,} bytes")
    try:
        header = _decode(frames[0])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"the first frame is not a msgpack header (pickles are never read): {error}") from None
    if len(header.arrays) > max_arrays:
        raise InputError(f"the message has {len(header.arrays):,} arrays, past the limit of {max_arrays:,}")
    return header


def decode(frames: Frames, header: Header | None = None) -> Message:
    """Check the frames against their header. The arrays are read-only views of them."""
    header = header or decode_header(frames)
    if header.version != VERSION:
        raise InputError(f"protocol version {header.version} is not supported: this side speaks {VERSION}")
    if len(frames) != 1 + len(header.arrays):
        raise InputError(
            f"the message is truncated or padded: its header lists {len(header.arrays)} arrays "
            f"and {len(frames) - 1} frames follow"
        )
    arrays = {array.name: _view(array, frame) for array, frame in zip(header.arrays, frames[1:], strict=True)}
    if len(arrays) != len(header.arrays):
        raise InputError("two arrays have the same name")
    return Message(header, arrays)


def unpacked_size(arrays: Mapping[str, Column]) -> int:
    return sum(math.prod(column.shape) * column.dtype.itemsize for column in arrays.values())


def _view(array: ArrayHeader, frame: bytes | memoryview) -> Column:
    """The array that a frame holds, without a copy, once its size has been checked against its description."""
    if array.dtype not in _DTYPES:
        raise InputError(f"{array.name!r} has dtype {array.dtype!r}. Use one of: {', '.join(_DTYPES)}")
    dtype = _DTYPES[array.dtype]
    values = math.prod(array.shape)
    check_size((values or math.prod(filter(None, array.shape))) * dtype.itemsize, repr(array.name))
    if array.encoding == "raw":
        _check_length(array, frame, values * dtype.itemsize)
        return np.frombuffer(frame, dtype).reshape(array.shape)
    if array.lead > len(array.shape) or 0 in array.shape or (array.encoding == "bits" and dtype != np.bool_):
        raise InputError(f"{array.name!r}: {array.dtype}{list(array.shape)} cannot be {array.encoding}")
    packed = Packed(array.encoding, dtype, array.shape, array.lead, np.frombuffer(frame, np.uint8))
    if array.encoding == "bits":
        _check_length(array, frame, packed.frames * -(-packed.frame_bytes // 8))
    return packed


def _check_length(array: ArrayHeader, frame: bytes | memoryview, expected: int) -> None:
    if len(frame) != expected:
        raise InputError(
            f"{array.name!r} is truncated or padded: {array.dtype}{list(array.shape)} takes "
            f"{expected:,} bytes and its frame has {len(frame):,}"
        )
