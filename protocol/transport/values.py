"""Nested values on the wire, such as a Dict observation: msgpack, in which nil stands for the array named by its path.

So `{"camera": nil, "speed": 3}` under the name `observation` goes with the array `observation/camera`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from protocol.errors import InputError
from protocol.tables import MAX_AXES
from protocol.transport.packing import Array, Column, unpack

MAX_DEPTH = 2 * MAX_AXES


def split(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    """`value` as plain data. Its arrays move to `arrays`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {key: split(part, f"{name}/{key}", arrays) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [split(part, f"{name}/{index}", arrays) for index, part in enumerate(value)]
    array = np.asarray(value)
    if array.dtype.kind not in "biufU":
        raise InputError(f"{name} is a {type(value).__name__} that does not hold numbers")
    if not array.shape:
        return array.item()
    arrays[name] = array
    return None


def joined(plain: Any, name: str, arrays: dict[str, Column], depth: int = 0) -> Any:
    """The inverse of `split`, with tuples for lists. It removes the arrays that it uses from `arrays`."""
    if depth > MAX_DEPTH:
        raise InputError(f"{name.partition('/')[0]} is nested past the limit of {MAX_DEPTH} levels")
    if isinstance(plain, dict):
        return {key: joined(part, f"{name}/{key}", arrays, depth + 1) for key, part in plain.items()}
    if isinstance(plain, list):
        return tuple(joined(part, f"{name}/{index}", arrays, depth + 1) for index, part in enumerate(plain))
    if plain is None and name in arrays:
        return np.array(unpack(arrays.pop(name)))
    return plain
