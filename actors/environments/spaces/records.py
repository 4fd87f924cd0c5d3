"""Walks the nested parts of Gymnasium's spaces and values, and converts spaces to the data of spaces.json and back."""

import math
from collections.abc import Callable, Iterator, Mapping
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


def parts_of(space: AnySpace | None) -> dict[Any, AnySpace]:
    """The parts of a Dict by key, or of a Tuple by index. Any other space has none."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def item_spaces(space: AnySpace) -> list[AnySpace]:
    """The space of a Sequence's items, or those of a Graph's nodes and any edges. Any other space has none."""
    if isinstance(space, spaces.Graph):
        return [space.node_space] if space.edge_space is None else [space.node_space, space.edge_space]
    return [space.feature_space] if isinstance(space, spaces.Sequence) else []


def leaves(space: AnySpace, keys: Keys = ()) -> Iterator[tuple[Keys, AnySpace]]:
    """The parts that are no Dict or Tuple, in the order in which Gymnasium flattens them."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield keys, space
    for key, part in parts_of(space).items():
        yield from leaves(part, (*keys, key))


def nested(space: AnySpace, value_of: Callable[[Keys, AnySpace], Any], keys: Keys = ()) -> Any:
    """The `value_of` each of the space's `leaves`, in the space's structure."""
    if isinstance(space, spaces.Dict):
        return {key: nested(part, value_of, (*keys, key)) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(part, value_of, (*keys, index)) for index, part in enumerate(space.spaces))
    return value_of(keys, space)


def part_at(value: Any, keys: Keys) -> Any:
    for key in keys:
        value = value[key]
    return value


def same_value(one: Any, other: Any, tolerance: float = 0.0) -> bool:
    """Whether they have the same structure and contents. Floats may differ by the relative `tolerance`."""
    if isinstance(one, str) or isinstance(other, str):
        return isinstance(one, str) and isinstance(other, str) and one == other
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same_value(one[key], other[key], tolerance) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(same_value(*pair, tolerance) for pair in zip(one, other, strict=True))
    if type(one) is type(other) and hasattr(one, "__dict__") and not hasattr(one, "__array__"):
        return one is other or same_value(vars(one), vars(other), tolerance)
    ours, theirs = np.asarray(one), np.asarray(other)
    if ours.shape != theirs.shape:
        return False
    if ours.dtype.kind == theirs.dtype.kind == "f":
        return bool(np.allclose(ours, theirs, rtol=tolerance, atol=0, equal_nan=True))
    return bool(np.array_equal(ours, theirs))


def name_of(whole: str, keys: Keys) -> str:
    """A part's name, such as `observation/camera`."""
    return "/".join([whole, *map(str, keys)])


def key_of(keys: Keys) -> str:
    """What settings call a part of the observation: `arm/angle`, or for the whole of it `observation`."""
    return "/".join(map(str, keys)) or "observation"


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
    if items := item_spaces(space):
        return f"{type(space).__name__} of {' and '.join(map(summary_of, items))}"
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
    if isinstance(space, spaces.Sequence):
        return Space("Sequence", parts=(to_record(space.feature_space),), stack=space.stack)
    if isinstance(space, spaces.Graph):
        return Space("Graph", parts=tuple(map(to_record, item_spaces(space))))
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
        case "Sequence":
            return spaces.Sequence(parts[0], stack=record.stack)
        case "Graph":
            nodes, edges, *_ = *parts, None
            return spaces.Graph(nodes, edges)
    return Opaque(record.text)


def _bound(bound: Array) -> tuple[int | float | str, ...]:
    values = np.ravel(bound)
    if (values == values[:1]).all():
        values = values[:1]
    return tuple(+value if math.isfinite(value) else str(value) for value in values.tolist())  # + makes a bool an int


def _array(bound: tuple[int | float | str, ...], record: Space) -> Array:
    values = [float(value) if isinstance(value, str) else value for value in bound]
    return np.resize(np.array(values, record.dtype), record.shape)
