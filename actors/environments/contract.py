"""Checks what an environment's `reset` and `step` return against Gymnasium's API, and stacks it into batches.

Each refusal is a `ContractError`, whose message reads on from the environment's name.
"""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from actors.environments.spaces.records import AnySpace, Keys, nested, part_at
from protocol.errors import InputError
from protocol.transport.packing import Array

AnyEnv = gymnasium.Env[Any, Any]
AnyVectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]

RESET_FORM = "`reset(self, *, seed=None, options=None)` must return (observation, info), where info is a dict"
STEP_FORM = "`step` must return (observation, reward, terminated, truncated, info), where info is a dict"
_OLD_API = "If it was written for the old gym API, update it, or wrap it in shimmy's GymV21CompatibilityV0"
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class ContractError(Exception):
    """An environment does not keep to Gymnasium's API or to its own spaces. Trying again would not help."""


@contextmanager
def refusing_breaches(name: str) -> Iterator[None]:
    """Turn a breach of the API by the environment `name` into an InputError."""
    try:
        yield
    except ContractError as error:
        raise InputError(f"environment {name!r} {error}") from None


@contextmanager
def refusing_kwargs(name: str) -> Iterator[None]:
    """Turn the TypeError of a constructor that does not take its arguments into an InputError."""
    try:
        yield
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise InputError(f"environment {name!r} does not take these env.kwargs: {error}") from None


def checked_result(result: Any, length: int, form: str) -> Any:
    """Return the result of a `reset` or a `step` if it is `length` values that end with an info. `form` is the rule."""
    if not isinstance(result, (tuple, list)):
        given = f"one {type(result).__name__}"
    elif len(result) != length:
        given = f"{len(result)} values"
    elif not isinstance(result[-1], (dict, Mapping)):
        given = f"an info of type {type(result[-1]).__name__}"
    else:
        return result
    raise ContractError(f"returned {given}, but {form}. {_OLD_API}")


def check_old_api(error: Exception) -> None:
    """Raise a ContractError if `error` arose where we, or one of Gymnasium's wrappers, called on the old gym API.

    A wrapper such as TimeLimit fails on such an environment before its result can reach `checked_result`.
    """
    frame = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    module = frame.f_globals.get("__name__", "")
    in_wrapper = module.startswith("gymnasium.") and isinstance(frame.f_locals.get("self"), gymnasium.Wrapper)
    if not (in_wrapper or module.startswith("actors.environments.")) or not isinstance(error, TypeError | ValueError):
        return
    if "reset() got an unexpected keyword argument" in str(error):
        raise ContractError(f"has a reset with other arguments ({error}), but {RESET_FORM}. {_OLD_API}") from None
    form = {"reset": RESET_FORM, "step": STEP_FORM}.get(frame.f_code.co_name)
    if form and "unpack" in str(error):
        raise ContractError(f"returned something else ({error}), but {form}. {_OLD_API}") from None


def stack_scalars(values: Sequence[Any], dtype: type, name: str) -> Array:
    """Stack each copy's reward or flag, called `name`, as [copies]. An array that holds one value counts as that."""
    try:
        stacked: Array = np.array(values, dtype)
        if stacked.ndim == 1:
            return stacked
    except (TypeError, ValueError):
        pass  # the copies gave different shapes, or no numbers, which the loop below sorts out
    stacked = np.empty(len(values), dtype)
    for index, value in enumerate(values):
        try:
            stacked[index] = np.asarray(value, dtype).item()
        except (TypeError, ValueError):
            raise ContractError(f"gave {_brief(value)} as `{name}`. Make `step` return a single value for it") from None
    return stacked


def stack_observations(space: AnySpace, values: Sequence[Any]) -> Any:
    """Stack each copy's observation, in the structure of `space`, into new arrays of [copies, ...].

    A part that is no array, such as Text, becomes a tuple of the copies' values.
    """
    return nested(space, lambda keys, part: _stack_part(part, _parts(values, keys), _name(keys)))


def checked_batch(space: AnySpace, batch: Any, count: int) -> Any:
    """Check a vector environment's batch of `count` observations, and return it as `stack_observations` would."""

    def checked(keys: Keys, part: AnySpace) -> Any:
        return _stack_part(part, one_for_each(_parts([batch], keys)[0], count, _name(keys)), _name(keys))

    return nested(space, checked)


def checked_reset(name: str, vector: AnyVectorEnv, seed: Any = None, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Reset the vector environment `name`, and check its results as `Copies` checks a copy's."""
    with refusing_breaches(name):
        observations, info = checked_result(vector.reset(seed=seed, **options), 2, RESET_FORM)
        return checked_batch(vector.single_observation_space, observations, vector.num_envs), info


def checked_step(name: str, vector: AnyVectorEnv, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
    """As `checked_reset`, for a step."""
    count = vector.num_envs
    with refusing_breaches(name):
        observations, reward, terminated, truncated, info = checked_result(vector.step(actions), 5, STEP_FORM)
        return (
            checked_batch(vector.single_observation_space, observations, count),
            stack_scalars(one_for_each(reward, count, "reward"), np.float64, "reward"),
            stack_scalars(one_for_each(terminated, count, "terminated"), np.bool_, "terminated"),
            stack_scalars(one_for_each(truncated, count, "truncated"), np.bool_, "truncated"),
            info,
        )


def one_for_each(batch: Any, count: int, name: str) -> Any:
    """Return a vector environment's `batch`, called `name`, if it has an entry for each of `count` environments."""
    try:
        if len(batch) == count:
            return batch
    except TypeError:
        pass
    raise ContractError(
        f"gave {_brief(batch)} as `{name}`. Its vector form must give one for each of its {count} copies"
    )


def _name(keys: Keys) -> str:
    return "observation" + "".join([f"[{key!r}]" for key in keys])


def _parts(wholes: Sequence[Any], keys: Keys) -> Sequence[Any]:
    try:
        return [part_at(whole, keys) for whole in wholes] if keys else wholes
    except (LookupError, TypeError):
        raise ContractError(f"gave no {_name(keys)}. Return every part that its observation_space declares") from None


def _stack_part(space: AnySpace, values: Sequence[Any], name: str) -> Any:
    if not isinstance(space, _ARRAY_SPACES):
        return tuple(values)
    try:
        stacked = np.array(values)
    except ValueError:  # the copies' shapes differ
        raise _wrong_form(space, values, name) from None
    if stacked.shape[1:] != space.shape or stacked.dtype.kind not in "biuf":
        raise _wrong_form(space, values, name)
    if isinstance(space, spaces.Discrete):
        _refuse_any((stacked < space.start) | (stacked >= int(space.start) + int(space.n)), stacked, space, name)
    elif isinstance(space, spaces.MultiDiscrete):
        _refuse_any((stacked < space.start) | (stacked - space.start >= space.nvec), stacked, space, name)
    if stacked.dtype == space.dtype:
        return stacked
    with np.errstate(over="ignore", invalid="ignore"):  # an overflow gives infinity, which is refused before storing
        converted = stacked.astype(space.dtype)
    if converted.dtype.kind != "f":
        _refuse_any(converted != stacked, stacked, space, name)
    return converted


def _refuse_any(outside: Array, stacked: Array, space: AnySpace, name: str) -> None:
    if outside.any():
        raise ContractError(
            f"gave {stacked[outside][0]} in its {name}, which {_brief(space)} cannot hold. "
            "Return values of that space, or declare an observation_space that holds them"
        )


def _wrong_form(space: AnySpace, values: Sequence[Any], name: str) -> ContractError:
    """The error for the first of `values` that is not an array of numbers with the shape of `space`."""
    given = "that is not an array of numbers"
    for value in values:
        try:
            array = np.asarray(value)
        except ValueError:
            break
        if array.dtype.kind not in "biuf":
            given = f"of {_brief(value)}"
            break
        if array.shape != space.shape:
            given = f"of shape {array.shape}"
            break
    return ContractError(
        f"gave an {name} {given}, but its observation_space declares numbers of shape {space.shape}. "
        "Make `reset`, `step` and the space agree"
    )


def _brief(value: object) -> str:
    """A value's repr, on one short line."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else f"{text[:77]}..."
