"""Recognises and builds batched simulators: a vector environment's class or function, or `envpool:ID`."""

import inspect
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from actors.environments.arrays import NumpyArrays
from actors.environments.autoreset import Simulator
from actors.environments.contract import refusing_breaches
from actors.environments.ids import Kind, kind_of
from actors.environments.normalizing_wrappers import without_normalizers
from actors.environments.registry import Creator, creator_of, find_source, find_wrapper
from actors.environments.wrapper_stack import attribute_of, layers
from protocol.errors import InputError
from protocol.formats.spaces import Reading
from protocol.process.variables import with_variables
from protocol.settings import EnvSettings

WIDTH = "num_envs"
_ATTRIBUTES = (WIDTH, "single_observation_space", "single_action_space")

# Only a call shows that a function without `num_envs` builds a simulator. These are the sources and arguments that did,
# each with what it built, until `make_simulator` takes that.
_discovered: list[tuple[Any, dict[str, Any], list[Any]]] = []


class IsBatchedError(InputError):
    """What was called to build one copy has built a batched simulator."""


def is_batched(settings: EnvSettings) -> bool:
    """Whether one instance simulates all of an actor's copies. A process builds such a simulator only once.

    EnvPool's are not counted, as any number of them, of any width, are cheap to build.
    """
    if kind_of(settings.name) not in (Kind.REGISTERED, Kind.OWN):
        return False
    source = find_source(settings.name)
    if _discovery(settings) is not None:
        return True
    if isinstance(source, EnvSpec):
        return not source.entry_point
    return _is_vector_class(source) or WIDTH in _parameters(source)


def preferred_width(settings: EnvSettings) -> int | None:
    """The `num_envs` of a batched simulator's arguments, or else its default, if that is above 1."""
    source = find_source(settings.name)
    arguments = (source.kwargs if isinstance(source, EnvSpec) else {}) | settings.kwargs
    if WIDTH in arguments:
        width = with_variables(arguments)[WIDTH]
        if isinstance(width, bool) or not isinstance(width, int) or width < 1:
            raise InputError(f"env.kwargs.{WIDTH} must be a positive integer, not {width!r}")
        return width
    default = getattr(_parameters(creator_of(source)).get(WIDTH), "default", None)
    return default if isinstance(default, int) and default > 1 else None


def takes_width(settings: EnvSettings) -> bool:
    """Whether a batched simulator can be asked for a number of copies."""
    source = find_source(settings.name)
    if isinstance(source, EnvSpec):
        return not source.entry_point
    parameters = _parameters(source)
    passes_on = _is_vector_class(source) and any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return WIDTH in parameters or (passes_on and _base_takes_width(source))


def keep_if_batched(settings: EnvSettings, built: Any) -> bool:
    """Whether what the source has `built` is a batched simulator. If so, it is kept for `make_simulator`."""
    if not isinstance(built, VectorEnv) and any(attribute_of(built, name) is None for name in _ATTRIBUTES):
        return False
    _discovered.append((find_source(settings.name), settings.kwargs, [built]))
    return True


def _discovery(settings: EnvSettings) -> list[Any] | None:
    key = (find_source(settings.name), settings.kwargs)
    return next((built for *own, built in reversed(_discovered) if tuple(own) == key), None)


def make_simulator(settings: EnvSettings, count: int, threads: int, reading: Reading) -> Simulator:
    """Build the simulator with `count` copies, unless it or its `env.kwargs` fix another number."""
    if unused := _discovery(settings):
        return as_simulator(settings, unused.pop(), reading)
    source, kwargs = find_source(settings.name), with_variables(settings.kwargs)
    if isinstance(source, EnvSpec):
        return as_simulator(settings, source.make(**kwargs | {"disable_env_checker": True}), reading)
    if kind_of(settings.name) is Kind.ENVPOOL:
        kwargs = {"num_threads": threads} | kwargs
    if takes_width(settings):
        kwargs = {WIDTH: count} | kwargs
    return as_simulator(settings, source(**kwargs), reading)


def as_simulator(settings: EnvSettings, env: Any, reading: Reading) -> Simulator:
    """Check what was built, and apply `env.wrappers`. From the first of Gymnasium's on, they get numpy arrays."""
    name = settings.name

    def in_numpy(env: Any) -> Any:
        if missing := [attribute for attribute in _ATTRIBUTES if attribute_of(env, attribute) is None]:
            raise InputError(
                f"environment {name!r} is batched, and was built as a {type(env).__name__} that lacks "
                f"`{'`, `'.join(missing)}`. Set what a gymnasium.vector.VectorEnv has"
            )
        if any(isinstance(layer, NumpyArrays) for layer in layers(env)):
            return env
        with refusing_breaches(name):
            return NumpyArrays(_without_statistics(name, env, reading))

    try:
        for entry in settings.wrappers:
            wrapper, arguments = find_wrapper(entry, vector=True)
            if getattr(wrapper, "__module__", "").startswith("gymnasium."):
                env = in_numpy(env)
            env = wrapper(env, **with_variables(arguments))
        return Simulator(name, _without_statistics(name, in_numpy(env), reading))
    except BaseException:
        if hasattr(env, "close"):
            env.close()
        raise


def copies_learn_statistics(env: Any) -> bool:
    """Whether a vector environment is made of single copies that have Gymnasium's normalising wrappers."""
    learning = "update_running_mean"
    for layer in layers(env):
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and all(layer.call("has_wrapper_attr", learning)):
            return any(layer.call("get_wrapper_attr", learning))
    return False


def _without_statistics(name: str, env: Any, reading: Reading) -> Any:
    if reading.replaces is None:
        return env
    if copies_learn_statistics(env):
        raise InputError(
            f"environment {name!r}: its copies learn statistics that are never saved. Remove their Normalize wrappers"
        )
    return without_normalizers(name, env, reading.replaces)


def _is_vector_class(source: Creator) -> bool:
    return isinstance(source, type) and issubclass(source, VectorEnv)


def _base_takes_width(source: Any) -> bool:
    return any(WIDTH in _parameters(base) for base in source.__mro__)


def _parameters(creator: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(creator).parameters)
    except (TypeError, ValueError):  # a compiled class may have no signature
        return {}
