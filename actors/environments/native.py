"""An id's native vector form: it is built only where it plays as copies would, and is checked as they are."""

import inspect
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from actors.environments.atari import FULL_SCREEN, RenderedAtari, is_atari_spec, without_life_options
from actors.environments.contract import (
    RESET_FORM,
    STEP_FORM,
    checked_batch,
    checked_result,
    one_for_each,
    refusing_breaches,
    stack_scalars,
)
from actors.environments.normalizing_wrappers import without_normalizers
from actors.environments.registry import find_source
from actors.environments.wrapper_stack import LIMIT, NO_LIMIT, layers, spec_limit
from protocol.errors import InputError
from protocol.formats.spaces import Reading
from protocol.process.variables import with_variables
from protocol.settings import EnvSettings
from protocol.transport.packing import Array

AnyVectorEnv = VectorEnv[Any, Any, Any]

_OPTIONS_OF_MAKE_VEC = {"num_envs", "vectorization_mode", "vector_kwargs", "wrappers"}
# The runtime stacks frames, so that replay stores each once, and scores are reported unclipped.
_ATARI = {"stack_num": 1, "reward_clipping": False}


def native_vector(settings: EnvSettings, count: int, threads: int, reading: Reading) -> AnyVectorEnv | None:
    """The id's own vector form, or None if it has none that suits the settings."""
    source = find_source(settings.name)
    if not isinstance(source, EnvSpec):
        return None
    atari = is_atari_spec(source)
    if atari and settings.kwargs.get("stack_num", 1) != 1:
        raise InputError("env.kwargs.stack_num: stack frames with env.history instead")
    wrapped = source.additional_wrappers or settings.wrappers
    if wrapped and not source.entry_point:
        raise InputError(f"environment {settings.name!r} has only a vector form, which takes no wrappers")
    if wrapped or not source.vector_entry_point or (reading.form == "copies" and source.entry_point):
        return None
    if not atari:
        return _make_native(settings.name, source, with_variables(settings.kwargs), count, reading)
    kwargs = {**_ATARI, "num_threads": threads, **without_life_options(with_variables(settings.kwargs))}
    render_mode = kwargs.pop("render_mode", None)
    native = _make_native(settings.name, source, kwargs, count, reading)
    twin = _make_native(settings.name, source, kwargs | FULL_SCREEN, count, reading) if native and render_mode else None
    return RenderedAtari(native, twin) if native and twin else native


def _make_native(name: str, spec: EnvSpec, kwargs: dict[str, Any], count: int, reading: Reading) -> AnyVectorEnv | None:
    """`count` environments in the vector form, or None if copies must be played instead."""
    entry_point: Any = spec.vector_entry_point
    signature = inspect.signature(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point)
    limit = spec_limit(name, spec, kwargs)
    unlimited = kwargs.get(LIMIT) == -1
    kwargs = {key: value for key, value in kwargs.items() if key not in (LIMIT, "disable_env_checker")}
    if spec.entry_point and not _takes(signature, spec, kwargs, limit):
        return None
    if limit:
        kwargs[LIMIT] = limit
    elif unlimited and (spec.max_episode_steps or LIMIT in signature.parameters):
        kwargs[LIMIT] = NO_LIMIT
    native = gymnasium.make_vec(spec, count, "vector_entry_point", **deepcopy(kwargs))
    try:
        if not (problem := _why_unusable(native, reading)):
            return native if reading.replaces is None else without_normalizers(name, native, reading.replaces)
    except BaseException:
        native.close()
        raise
    native.close()
    if not spec.entry_point:
        raise InputError(f"environment {name!r}: {problem}")
    return None


def checked_reset(name: str, native: AnyVectorEnv, seed: Any) -> tuple[Any, dict[str, Any]]:
    """Reset the vector form of the environment `name`, and check its results as `Copies` checks a copy's."""
    with refusing_breaches(name):
        observations, info = checked_result(native.reset(seed=seed), 2, RESET_FORM)
        return checked_batch(native.single_observation_space, observations, native.num_envs), info


def checked_step(name: str, native: AnyVectorEnv, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
    """As `checked_reset`, for a step."""
    count = native.num_envs
    with refusing_breaches(name):
        observations, reward, terminated, truncated, info = checked_result(native.step(actions), 5, STEP_FORM)
        return (
            checked_batch(native.single_observation_space, observations, count),
            stack_scalars(one_for_each(reward, count, "reward"), np.float64, "reward"),
            stack_scalars(one_for_each(terminated, count, "terminated"), np.bool_, "terminated"),
            stack_scalars(one_for_each(truncated, count, "truncated"), np.bool_, "truncated"),
            info,
        )


def _takes(signature: inspect.Signature, spec: EnvSpec, kwargs: dict[str, Any], limit: int | None) -> bool:
    """Whether the vector form names each argument, and needs none of what `gymnasium.make` does with one."""
    parameters = signature.parameters
    if kwargs.keys() - parameters.keys() or kwargs.keys() & _OPTIONS_OF_MAKE_VEC:
        return False
    if kwargs.get("render_mode") not in (None, "rgb_array"):
        return False
    if limit is None and LIMIT in parameters and parameters[LIMIT].default is not None:
        return False
    if (LIMIT not in parameters) if limit else spec.max_episode_steps:
        return False
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return takes_any or not spec.kwargs.keys() - parameters.keys() - _OPTIONS_OF_MAKE_VEC


def _why_unusable(native: AnyVectorEnv, reading: Reading) -> str:
    if native.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) != AutoresetMode.NEXT_STEP:
        return "its autoreset mode must be NEXT_STEP"
    for layer in layers(native):
        if reading.replaces is not None and isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            learning = "update_running_mean"
            if all(layer.call("has_wrapper_attr", learning)) and any(layer.call("get_wrapper_attr", learning)):
                return "its copies learn statistics that are never saved. Remove their Normalize wrappers"
    return ""
