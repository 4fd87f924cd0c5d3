"""Builds one copy of an environment, from a registered spec or from a class or function, and applies `env.wrappers`."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from actors.environments.atari import as_atari_copy, is_atari_spec, preprocessed
from actors.environments.contract import AnyEnv
from actors.environments.normalizing_wrappers import without_normalizers
from actors.environments.registry import Creator, WrapperCall, find_source, find_wrapper
from actors.environments.simulators import IsBatchedError, keep_if_batched
from actors.environments.wrapper_stack import LIMIT, checked_limit
from protocol.errors import InputError
from protocol.formats.spaces import Reading
from protocol.process.variables import with_variables
from protocol.settings import EnvSettings

USE_SELF_PLAY = "Use the preset `ppo-self-play`"


class Adapter(gymnasium.Env[Any, Any]):
    """A `gymnasium.Env` around an object that has its spaces, `reset` and `step`, but not that base class."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.observation_space = inner.observation_space
        self.action_space = inner.action_space
        self.metadata = getattr(inner, "metadata", self.metadata)
        self.render_mode = getattr(inner, "render_mode", None)

    def __getattr__(self, name: str) -> Any:
        """The object's own attributes, such as `action_masks`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if options is None:
            return self._inner.reset(seed=seed)
        return self._inner.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self._inner.step(action)

    def render(self) -> Any:
        return self._inner.render()

    def close(self) -> None:
        if hasattr(self._inner, "close"):
            self._inner.close()


def copy_builder(settings: EnvSettings, reading: Reading) -> Callable[[], AnyEnv]:
    """A function that builds one copy, with its wrappers."""
    wrappers = [find_wrapper(wrapper) for wrapper in settings.wrappers]
    return partial(_build_copy, settings, find_source(settings.name), wrappers, reading)


def _build_copy(
    settings: EnvSettings, source: EnvSpec | Creator, wrappers: Sequence[WrapperCall], reading: Reading
) -> AnyEnv:
    """Build the environment, and wrap it. Constructors get their own arguments, which they may change."""
    name, kwargs = settings.name, with_variables(settings.kwargs)
    frame_size: dict[str, Any] = {}
    if isinstance(source, EnvSpec) and reading.preprocesses_atari and is_atari_spec(source):
        source, kwargs, frame_size = as_atari_copy(source, kwargs, wrappers)
    if isinstance(source, EnvSpec):
        checked_limit(name, kwargs.get(LIMIT))
        env = gymnasium.make(source, **kwargs | {"disable_env_checker": True})
    else:
        # As in `gymnasium.make`, this argument asks for a time limit, unless the constructor takes it itself.
        if LIMIT not in inspect.signature(source).parameters and (
            limit := checked_limit(name, kwargs.pop(LIMIT, None))
        ):
            wrappers = [(gymnasium.wrappers.TimeLimit, {LIMIT: limit}), *wrappers]
        env = source(**kwargs)
    if keep_if_batched(settings, env):
        raise IsBatchedError(f"environment {name!r} is a batched simulator, and has no single copies")
    try:
        env = _as_gymnasium(name, env)
        for wrapper, arguments in wrappers:
            env = _as_gymnasium(name, wrapper(env, **with_variables(arguments)))
        if reading.replaces is not None:
            env = without_normalizers(name, env, reading.replaces)
        if reading.preprocesses_atari:
            env = preprocessed(env, frame_size)
    except BaseException:
        if hasattr(env, "close"):
            env.close()
        raise
    return env


def has_several_agents(env: Any) -> bool:
    """Whether an environment, or its class, has PettingZoo's API, in which the spaces are methods."""
    return callable(getattr(env, "observation_space", None))


def _as_gymnasium(name: str, built: Any) -> AnyEnv:
    """Return what a constructor or a wrapper built as a `gymnasium.Env`, or refuse it if it is no environment."""
    if isinstance(built, VectorEnv):
        raise InputError(f"environment {name!r}: a wrapper of one copy gave a vector environment")
    if not (hasattr(built, "reset") and hasattr(built, "step")):
        raise InputError(
            f"environment {name!r} was built as a {type(built).__name__}, which lacks `reset` or `step`. "
            "Its class or function, and each wrapper, must return an environment"
        )
    if has_several_agents(built):
        raise InputError(f"environment {name!r} has several agents, and this algorithm takes one. {USE_SELF_PLAY}")
    for space in ("observation_space", "action_space"):
        if not isinstance(getattr(built, space, None), gymnasium.Space):
            raise InputError(f"environment {name!r}: its constructor must set `{space}` to one of gymnasium.spaces")
    return built if isinstance(built, gymnasium.Env) else Adapter(built)
