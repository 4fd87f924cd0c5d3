"""The most steps that an environment's episodes can have, as far as it declares that."""

import math
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from actors.environments.atari import emulator_of
from actors.environments.layers import layers
from protocol.errors import InputError

LIMIT = "max_episode_steps"
FRAME_LIMIT = "max_num_frames_per_episode"  # ale-py's
NO_LIMIT = 2**31 - 1  # for a vector form that must be given a number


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
    frames, skip = arguments.get(FRAME_LIMIT), arguments.get("frameskip", 1)
    if emulator := emulator_of(stack[-1]):
        frames, skip = emulator.ale.getInt(FRAME_LIMIT), emulator._frameskip
    if frames:
        skips = [layer.frame_skip for layer in stack if isinstance(layer, AtariPreprocessing)]
        limits.append(math.ceil(frames / math.prod(skips, start=min(skip) if isinstance(skip, tuple) else skip)))
    return min((limit for limit in limits if isinstance(limit, int) and 0 < limit != NO_LIMIT), default=None)
