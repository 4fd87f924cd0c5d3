"""Converts Gymnasium spaces to the plain data of spaces.json and back, and walks their nested parts."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from protocol.formats.spaces import Space
from protocol.transport.packing import Array

AnySpace = spaces.Space[Any]
Keys = tuple[str | int, ...]  # lead from a Dict or a Tuple to one of its parts

# The longest vector that an observation may flatten to, and the most actions: a network has weights for each.
MAX_WIDTH = 2**24


class Opaque(spaces.Space[Any]):
    """Stands for a recorded space that has no vector form. Only its class name is known."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name


def leaves(space: AnySpace, keys: Keys = ()) -> Iterator[tuple[Keys, AnySpace]]:
    """The parts that are no Dict or Tuple, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from leaves(part, (*keys, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves(part, (*keys, index))
    else:
        yield keys, space


def part_at(value: Any, keys: Keys) -> Any:
    for key in keys:
        value = value[key]
    return value


def name_of(whole: str, keys: Keys) -> str:
    """A part's name, such as `observation/camera`."""
    return "/".join([whole, *map(str, keys)])


def is_flattenable(space: AnySpace) -> bool:
    try:
        return bool(space.is_np_flattenable)
    except NotImplementedError:
        return False


def summary_of(space: AnySpace) -> str:
    """A few words on a space that is no Dict or Tuple, for the log."""
    if isinstance(space, spaces.Box):
        return f"Box of {space.dtype} {list(space.shape)}"
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return " ".join(str(space).split())[:80]
    return space.name if isinstance(space, Opaque) else type(space).__name__


def to_record(space: AnySpace) -> Space:
    dtype = str(space.dtype)
    if isinstance(space, spaces.Box):
        return Space("Box", dtype, space.shape, _bound(space.low), _bound(space.high))
    if isinstance(space, spaces.Discrete):
        return Space("Discrete", dtype, (), (int(space.start),), (int(space.start) + int(space.n) - 1,))
    if isinstance(space, spaces.MultiDiscrete):
        return Space("MultiDiscrete", dtype, space.shape, _bound(space.start), _bound(space.start + space.nvec - 1))
    if isinstance(space, spaces.MultiBinary):
        return Space("MultiBinary", dtype, space.shape)
    if isinstance(space, spaces.Text):
        return Space("Text", low=(space.min_length,), high=(space.max_length,), text="".join(space.character_list))
    if isinstance(space, spaces.Dict):
        keys = tuple(key if isinstance(key, int) else str(key) for key in space.spaces)
        return Space("Dict", keys=keys, parts=tuple(map(to_record, space.spaces.values())))
    if isinstance(space, spaces.Tuple):
        return Space("Tuple", parts=tuple(map(to_record, space.spaces)))
    if isinstance(space, spaces.OneOf) and is_flattenable(space):
        return Space("OneOf", parts=tuple(map(to_record, space.spaces)))
    return Space("other", text=type(space).__name__)


def from_record(record: Space) -> AnySpace:
    parts = [from_record(part) for part in record.parts]
    match record.kind:
        case "Box":
            low, high = _array(record.low, record), _array(record.high, record)
            return spaces.Box(low, high, record.shape, np.dtype(record.dtype).type)
        case "Discrete":
            return spaces.Discrete(int(record.high[0]) - int(record.low[0]) + 1, start=int(record.low[0]))
        case "MultiDiscrete":
            low, high = _array(record.low, record), _array(record.high, record)
            return spaces.MultiDiscrete(high - low + 1, record.dtype, start=low)
        case "MultiBinary":
            return spaces.MultiBinary(record.shape)
        case "Text":
            return spaces.Text(int(record.high[0]), min_length=int(record.low[0]), charset=record.text)
        case "Dict":
            named: list[Any] = list(zip(record.keys, parts, strict=True))
            return spaces.Dict(named)  # a list keeps its order, and a dict would be sorted
        case "Tuple":
            return spaces.Tuple(parts)
        case "OneOf":
            return spaces.OneOf(parts)
    return Opaque(record.text)


def _bound(bound: Array) -> tuple[int | float | str, ...]:
    values = np.ravel(bound)
    if (values == values[:1]).all():
        values = values[:1]
    return tuple(+value if math.isfinite(value) else str(value) for value in values.tolist())  # + makes a bool an int


def _array(bound: tuple[int | float | str, ...], record: Space) -> Array:
    values = [float(value) if isinstance(value, str) else value for value in bound]
    return np.resize(np.array(values, record.dtype), record.shape)
