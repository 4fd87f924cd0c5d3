"""Says, in words for an error, how one Gymnasium space differs from another."""

from collections.abc import Collection

import numpy as np
from gymnasium import spaces

from actors.environments.spaces.actions import HUGE_BOUND
from actors.environments.spaces.observations import Observations
from actors.environments.spaces.records import AnySpace, Opaque, from_record, item_spaces, leaves, name_of, summary_of
from protocol.errors import InputError
from protocol.formats.spaces import Spaces
from protocol.settings import EnvSettings


def check_spaces(settings: EnvSettings, observation: AnySpace, action: AnySpace, trained: Spaces) -> None:
    """Refuse an environment with these spaces unless a policy that learned in `trained` can play it."""
    if problem := change_of_spaces(settings, observation, action, trained):
        raise changed_spaces(settings, problem)


def changed_spaces(settings: EnvSettings, problem: str) -> InputError:
    return InputError(
        f"environment {settings.name!r} has other spaces than the run began with: {problem}. "
        "Start a new run with --init-from"
    )


def change_of_spaces(settings: EnvSettings, observation: AnySpace, action: AnySpace, trained: Spaces) -> str:
    """Describe why a policy that learned in `trained` cannot play an environment with these spaces, or return "".

    An observation's bounds may well change. Those of an action decide what the policy's values mean.
    """
    recorded = from_record(trained.observation)
    ours, theirs = (Observations(space, settings, trained.reading).left_out for space in (recorded, observation))
    taken = {name_of("observation", keys) for keys, _ in leaves(recorded)} - ours.keys()
    problem = difference("observation", observation, recorded, bounds=False, ignored={*ours, *theirs} - taken)
    return problem or difference("action", action, from_record(trained.action), bounds=True)


def difference(whole: str, found: AnySpace, wanted: AnySpace, bounds: bool, ignored: Collection[str] = ()) -> str:
    """Describe the first part of `found` that is not as in `wanted`, or return "". `whole` is the spaces' name.

    Floats of any precision count as the same. The bounds of a Box are compared only with `bounds`. Parts are
    matched by name, in any order, and those in `ignored` are passed over.
    """
    found_parts = {name_of(whole, keys): part for keys, part in leaves(found) if name_of(whole, keys) not in ignored}
    wanted_parts = {name_of(whole, keys): part for keys, part in leaves(wanted) if name_of(whole, keys) not in ignored}
    if found_parts.keys() != wanted_parts.keys():
        return f"it has {', '.join(found_parts)}, not {', '.join(wanted_parts)}"
    for name, part in found_parts.items():
        other = wanted_parts[name]
        if not _same_form(part, other):
            return f"its {name} is {summary_of(part)}, not {summary_of(other)}"
        if bounds and isinstance(part, spaces.Box) and isinstance(other, spaces.Box):
            for side in ("low", "high"):
                ours, theirs = (_bound(box, side) for box in (other, part))
                if len(places := np.flatnonzero(~np.isclose(theirs, ours, atol=0))):
                    return f"its {name} has {side} = {theirs[places[0]]:g} at [{places[0]}], not {ours[places[0]]:g}"
    return ""


def _same_form(one: AnySpace, other: AnySpace) -> bool:
    if isinstance(one, spaces.Box) and isinstance(other, spaces.Box):
        same_kind = one.low.dtype.kind == other.low.dtype.kind and (one.dtype == np.uint8) == (other.dtype == np.uint8)
        return one.shape == other.shape and same_kind
    if isinstance(one, spaces.OneOf) and isinstance(other, spaces.OneOf):
        return len(one) == len(other) and all(map(_same_form, one.spaces, other.spaces))
    if isinstance(other, Opaque):
        return summary_of(one) == summary_of(other)
    if item_spaces(one) and type(one) is type(other):
        ours, theirs = (spaces.Tuple(item_spaces(space)) for space in (one, other))
        return getattr(one, "stack", True) == getattr(other, "stack", True) and not difference("", ours, theirs, False)
    if isinstance(one, spaces.Text) and isinstance(other, spaces.Text):
        return one.max_length == other.max_length and one.character_set <= other.character_set
    if isinstance(one, spaces.Discrete) and isinstance(other, spaces.Discrete):
        return bool(one.n == other.n and one.start == other.start)
    if isinstance(one, spaces.MultiDiscrete) and isinstance(other, spaces.MultiDiscrete):
        return np.array_equal(one.nvec, other.nvec) and np.array_equal(one.start, other.start)
    return type(one) is type(other) and one.shape == other.shape


def _bound(box: spaces.Box, side: str) -> np.typing.NDArray[np.float64]:
    """A Box's `low` or `high`, flattened, with infinity for a bound so large that it stands for none."""
    values = np.ravel(getattr(box, side)).astype(np.float64)
    return np.where(np.abs(values) < HUGE_BOUND, values, np.copysign(np.inf, values))
