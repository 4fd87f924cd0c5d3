"""Gives an Atari game that is played as copies the preprocessing of ale-py's vector environment, once."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import AtariPreprocessing

from actors.environments.atari import ShrunkScreens, emulator_of, screens_shape
from actors.environments.copies import AnyEnv
from actors.environments.layers import layers

LIFE_OPTIONS = ("episodic_life", "life_loss_info")  # with either, ale-py would end an episode at a lost life
ENDS_AT_LOST_LIFE = "repertory.episodic_life"  # the key in `metadata` that says that a wrapper would have done so
_SIZE_OPTIONS = ("img_height", "img_width", "grayscale")
_VECTOR_OPTIONS = ("stack_num", "num_threads", "thread_affinity_offset", "autoreset_mode")


def is_atari_spec(spec: EnvSpec) -> bool:
    return spec.entry_point in ("ale_py.env:AtariEnv", "ale_py:AtariEnv")


def without_life_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Episodes are whole games, and so are scores. `Environments` gives a lost life the discount of a termination."""
    return {name: value for name, value in kwargs.items() if name not in LIFE_OPTIONS}


def as_atari_copy(
    spec: EnvSpec, kwargs: dict[str, Any], wrappers: Sequence[tuple[Any, dict[str, Any]]]
) -> tuple[EnvSpec, dict[str, Any], dict[str, Any]]:
    """The spec and arguments that build the game as an `AtariCopy`, and the arguments of `ShrunkScreens`."""
    given = without_life_options(spec.kwargs | kwargs)
    size = {name: given.pop(name) for name in _SIZE_OPTIONS if name in given}
    skips = any(wrapper is AtariPreprocessing and own.get("frame_skip") != 1 for wrapper, own in wrappers)
    if skips and "frameskip" not in kwargs:
        given["frameskip"] = 1
    spec = dataclasses.replace(spec, entry_point="actors.environments.atari_copy:AtariCopy", kwargs={})
    return spec, {name: value for name, value in given.items() if name not in _VECTOR_OPTIONS}, size


def preprocessed(env: AnyEnv, size: dict[str, Any]) -> AnyEnv:
    """Shrink the screens of an Atari game, unless its wrappers make frames of their own. Any other `env` is kept."""
    emulator = emulator_of(env)
    if emulator is None:
        return env
    for layer in layers(env):
        if isinstance(layer, AtariPreprocessing):
            emulator.maxpool = emulator.use_fire_reset = False
            emulator.noop_max = 0
            env.metadata = {**env.metadata, ENDS_AT_LOST_LIFE: layer.terminal_on_life_loss}
            layer.terminal_on_life_loss = False
            return env
    space = env.observation_space
    return ShrunkScreens(env, **size) if isinstance(space, spaces.Box) and screens_shape(space.shape) else env
