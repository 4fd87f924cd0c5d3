"""Finds the parts of an observation whose changes float32 would round away, such as a Unix clock."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from actors.environments.spaces.records import AnySpace, Keys, leaves, name_of, part_at
from protocol.errors import InputError
from protocol.transport.packing import Array

NEGLIGIBLE = 1e-2  # rounding error, as a fraction of a reading's changes
LARGE = 1000  # a reading of this size may be an offset, even if the trial saw it never change
FLOAT64_NOISE = 1e-14  # relative changes below this are the simulator's own rounding


def wide_parts(space: AnySpace) -> dict[Keys, spaces.Box]:
    """The Boxes whose dtype holds values that float32 does not."""
    boxes = {keys: part for keys, part in leaves(space) if isinstance(part, spaces.Box)}
    return {keys: box for keys, box in boxes.items() if not np.can_cast(box.low.dtype, np.float32)}


def float64_parts(name: str, space: AnySpace, batches: Sequence[Any]) -> tuple[str, ...]:
    """The names of the parts that need float64, judged by consecutive observations of the environment `name`."""
    found = []
    for keys in wide_parts(space):
        part = name_of("observation", keys)
        values = np.stack([np.ravel(part_at(batch, keys)) for batch in batches])
        exact = values.astype(np.float64)
        if ((values != values[0]).any(0) & (exact == exact[0]).all(0)).any():
            raise InputError(
                f"environment {name!r}: {part} changes by less than a float64 of its size can tell. "
                "Subtract its offset in the environment"
            )
        # A part that has shown only zeros says nothing of what is to come.
        if _rounded_away(exact).any() or not values.any():
            found.append(part)
    return tuple(found)


def _rounded_away(values: Array) -> Array:
    """values: float64 [time, readings]. Returns bool [readings]."""
    size = np.abs(values).max(0)
    spread = np.ptp(values, axis=0)
    with np.errstate(over="ignore"):
        error = np.abs(values - values.astype(np.float32)).max(0)
    lost = (error > NEGLIGIBLE * spread) & (spread > FLOAT64_NOISE * size)
    # A large reading is judged by its usual change in one step: a clock may also jump by days between episodes.
    changes = np.sort(np.abs(np.diff(values, axis=0, prepend=values[:1])), axis=0)
    middle = len(changes) - 1 - np.count_nonzero(changes, axis=0) // 2  # of the changes that are not 0
    usual_change = np.take_along_axis(changes, middle[None], axis=0)[0]
    coarse = (size >= LARGE) & (size * np.finfo(np.float32).eps > NEGLIGIBLE * usual_change)
    return np.asarray(lost | coarse)
