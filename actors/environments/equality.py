"""Compares two values of any kind that an environment may give."""

from collections.abc import Mapping
from typing import Any

import numpy as np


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
