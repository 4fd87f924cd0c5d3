"""An id's native vector form: it is built only where it plays as copies would."""

import inspect
from copy import deepcopy
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from actors.environments.atari import FULL_SCREEN, RenderedAtari, is_atari_spec, without_life_options
from actors.environments.contract import AnyVectorEnv
from actors.environments.registry import find_source
from actors.environments.simulators import as_simulator, copies_learn_statistics
from actors.environments.wrapper_stack import LIMIT, NO_LIMIT, spec_limit
from protocol.errors import InputError
from protocol.formats.spaces import Reading
from protocol.process.variables import with_variables
from protocol.settings import EnvSettings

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
    prefers_copies = source.additional_wrappers or settings.wrappers or reading.form == "copies"
    if not source.vector_entry_point or (prefers_copies and source.entry_point):
        return None
    if not atari:
        native = _make_native(settings.name, source, with_variables(settings.kwargs), count)
        if native and source.entry_point and reading.replaces is not None and copies_learn_statistics(native):
            native.close()
            return None
        if native is None or type(native).__module__.startswith("gymnasium.envs.classic_control"):
            return native  # which needs no conversion, and is so fast that one would show
        return as_simulator(settings, native, reading)
    kwargs = {**_ATARI, "num_threads": threads, **without_life_options(with_variables(settings.kwargs))}
    kwargs.pop("autoreset_mode", None)  # every mode gives the same rows
    render_mode = kwargs.pop("render_mode", None)
    native = _make_native(settings.name, source, kwargs, count)
    twin = _make_native(settings.name, source, kwargs | FULL_SCREEN, count) if native and render_mode else None
    return RenderedAtari(native, twin) if native and twin else native


def _make_native(name: str, spec: EnvSpec, kwargs: dict[str, Any], count: int) -> AnyVectorEnv | None:
    """`count` environments in the vector form, or None if copies must be played instead."""
    entry_point: Any = spec.vector_entry_point
    signature = inspect.signature(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point)
    if not spec.entry_point:
        count = kwargs.pop("num_envs", count)
    limit = spec_limit(name, spec, kwargs)
    unlimited = kwargs.get(LIMIT) == -1
    kwargs = {key: value for key, value in kwargs.items() if key not in (LIMIT, "disable_env_checker")}
    if spec.entry_point and not _takes(signature, spec, kwargs, limit):
        return None
    if limit:
        kwargs[LIMIT] = limit
    elif unlimited and (spec.max_episode_steps or LIMIT in signature.parameters):
        kwargs[LIMIT] = NO_LIMIT
    return gymnasium.make_vec(spec, count, "vector_entry_point", **deepcopy(kwargs))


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
