"""Looks through an environment's wrappers, single or vector: for Atari's emulator, and for a declared time limit."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from protocol.errors import InputError

LIMIT = "max_episode_steps"
FRAME_LIMIT = "max_num_frames_per_episode"  # ale-py's
NO_LIMIT = 2**31 - 1  # for a vector form that must be given a number
_LINKS = ("env", "_env", "_inner")  # Gymnasium's name for what a wrapper holds, and those of plain objects


def link_of(layer: Any) -> str | None:
    """The name of the attribute in which `layer` holds the environment that it wraps, if it wraps one."""
    own = getattr(layer, "__dict__", {})
    return next((name for name in _LINKS if hasattr(own.get(name), "step")), None)


def layers(env: Any) -> list[Any]:
    """`env` and all that it wraps, outermost first."""
    found = [env]
    while (link := link_of(found[-1])) and not any(getattr(found[-1], link) is layer for layer in found):
        found.append(getattr(found[-1], link))
    return found


def attribute_of(env: Any, name: str) -> Any:
    """The attribute of the outermost layer that has it, or None."""
    return next((value for layer in layers(env) if (value := getattr(layer, name, None)) is not None), None)


def emulator_of(env: Any) -> Any:
    """The single environment of ale-py that `env` is or wraps, or None."""
    module = sys.modules.get("ale_py.env")
    innermost = layers(env)[-1]
    return innermost if module and isinstance(innermost, module.AtariEnv) else None


def checked_limit(name: str, given: Any) -> int | None:
    """The limit that a value of `max_episode_steps` asks for. As in `gymnasium.make`, -1 asks for none."""
    if given is None or given == -1:
        return None
    if isinstance(given, bool) or not isinstance(given, int) or given < 1:
        raise InputError(f"environment {name!r}: {LIMIT} must be a positive integer, or -1 for no limit, not {given!r}")
    return given


def spec_limit(name: str, spec: EnvSpec, kwargs: Mapping[str, Any]) -> int | None:
    """The limit that `gymnasium.make` sets."""
    return spec.max_episode_steps if kwargs.get(LIMIT) is None else checked_limit(name, kwargs[LIMIT])


def limit_of(env: Any, kwargs: Mapping[str, Any]) -> int | None:
    """The limit of one copy, or of a native vector environment, that was built with `kwargs`."""
    stack = layers(env)
    if copies := getattr(stack[-1], "envs", None):
        stack += layers(copies[0]) if isinstance(copies, list) else []
    spec = getattr(stack[-1], "spec", None)
    arguments = {**spec.kwargs, **kwargs} if isinstance(spec, EnvSpec) else kwargs
    limits: list[Any] = [layer._max_episode_steps for layer in stack if isinstance(layer, TimeLimit)]
    limits.append(kwargs.get(LIMIT) or (spec.kwargs.get(LIMIT) if isinstance(spec, EnvSpec) else None))
    if hasattr(env, "num_envs"):  # a simulator keeps its own time. The second name is Isaac Lab's
        limits += [attribute_of(env, name) for name in (LIMIT, "max_episode_length")]
    frames, skip = arguments.get(FRAME_LIMIT), arguments.get("frameskip", 1)
    if emulator := emulator_of(stack[-1]):
        frames, skip = emulator.ale.getInt(FRAME_LIMIT), emulator._frameskip
    if frames:
        skips = [layer.frame_skip for layer in stack if isinstance(layer, AtariPreprocessing)]
        limits.append(math.ceil(frames / math.prod(skips, start=min(skip) if isinstance(skip, tuple) else skip)))
    return min((limit for limit in limits if isinstance(limit, int) and 0 < limit != NO_LIMIT), default=None)
