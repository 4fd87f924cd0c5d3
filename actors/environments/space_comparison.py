"""Says, in words for an error, how one Gymnasium space differs from another."""

import numpy as np
from gymnasium import spaces

from actors.environments.actions import HUGE_BOUND
from actors.environments.space_record import AnySpace, leaves, name_of, summary_of


def difference(whole: str, found: AnySpace, wanted: AnySpace, bounds: bool) -> str:
    """Describe the first part of `found` that is not as in `wanted`, or return "". `whole` is the spaces' name.

    Floats of any precision count as the same. The bounds of a Box are compared only with `bounds`.
    """
    found_parts = {name_of(whole, keys): part for keys, part in leaves(found)}
    wanted_parts = {name_of(whole, keys): part for keys, part in leaves(wanted)}
    if found_parts.keys() != wanted_parts.keys():
        return f"it has {', '.join(found_parts)}, not {', '.join(wanted_parts)}"
    for name, part in found_parts.items():
        other = wanted_parts[name]
        if not _same_form(part, other):
            return f"its {name} is {summary_of(part)}, not {summary_of(other)}"
        if bounds and isinstance(part, spaces.Box) and isinstance(other, spaces.Box):
            for side in ("low", "high"):
                ours, theirs = (_bound(box, side) for box in (other, part))
                if len(places := np.flatnonzero(~np.isclose(theirs, ours))):
                    return f"its {name} has {side} = {theirs[places[0]]:g} at [{places[0]}], not {ours[places[0]]:g}"
    return ""


def _same_form(one: AnySpace, other: AnySpace) -> bool:
    if isinstance(one, spaces.Box) and isinstance(other, spaces.Box):
        return one.shape == other.shape and one.low.dtype.kind == other.low.dtype.kind
    if isinstance(one, spaces.Discrete) and isinstance(other, spaces.Discrete):
        return bool(one.n == other.n and one.start == other.start)
    if isinstance(one, spaces.MultiDiscrete) and isinstance(other, spaces.MultiDiscrete):
        return np.array_equal(one.nvec, other.nvec) and np.array_equal(one.start, other.start)
    return type(one) is type(other) and one.shape == other.shape


def _bound(box: spaces.Box, side: str) -> np.typing.NDArray[np.float64]:
    """A Box's `low` or `high`, flattened, with infinity for a bound so large that it stands for none."""
    values = np.ravel(getattr(box, side)).astype(np.float64)
    return np.where(np.abs(values) < HUGE_BOUND, values, np.copysign(np.inf, values))
