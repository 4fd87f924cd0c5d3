"""What a new run must know of its environments before it has settings: whether they have goals, or are Atari games."""

from collections.abc import Collection
from contextlib import closing, suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from msgspec.structs import replace

from actors.environments.hindsight import has_goals
from actors.environments.ids import Kind, kind_of
from actors.environments.one_copy import copy_builder
from actors.environments.registry import creator_of, find_source, is_atari
from actors.environments.simulators import is_batched
from actors.environments.wrapper_stack import emulator_of, layers
from protocol.formats.spaces import Reading
from protocol.process.global_random import keeping_global_generators
from protocol.settings import EnvSettings, Settings
from repertory._launch.plugins import allow_users_modules

ATARI_HISTORY = 4


class Look(NamedTuple):
    atari_history: int | None = None  # None unless it is an Atari game, and 1 if its wrappers stack frames
    goal_preset: str = ""  # the general preset that can relabel its goals, if it has any


class Looks(dict[str, Look]):
    """Those of one launch, so that it builds no environment twice for them."""

    def at(self, env: EnvSettings) -> Look:
        if env.name not in self:
            self[env.name] = _look_at(env)
        return self[env.name]


def with_frame_stack(settings: Settings, given: Collection[str], looks: Looks) -> Settings:
    """`settings` with the `env.history` that its Atari games need. `given` has the dotted keys that the user gave."""
    if "env.history" in given:
        return settings
    allow_users_modules(settings.env.id, settings.env.wrappers)
    histories = [history for env in settings.env.each() if (history := looks.at(env).atari_history)]
    return replace(settings, env=replace(settings.env, history=max(histories))) if histories else settings


def _look_at(env: EnvSettings) -> Look:
    with suppress(Exception):  # the launch reports why an environment cannot be built
        if kind_of(env.name) not in (Kind.REGISTERED, Kind.OWN) or is_batched(env):
            return Look()
        if not (is_atari(env) or _may_hold_either(env)):
            return Look()
        with keeping_global_generators(), closing(copy_builder(env, Reading(preprocesses_atari=True))()) as copy:
            if emulator_of(copy):
                return Look(1 if any("Stack" in type(layer).__name__ for layer in layers(copy)) else ATARI_HISTORY)
            return Look(goal_preset=_preset_for(copy.action_space) if has_goals(copy) else "")
    return Look()


def _preset_for(actions: spaces.Space[Any]) -> str:
    if isinstance(actions, spaces.Discrete):
        return "dqn"
    if isinstance(actions, spaces.Box) and np.issubdtype(actions.dtype, np.floating) and actions.is_bounded():
        return "sac"
    return ""


def _may_hold_either(env: EnvSettings) -> bool:
    """Only building it shows what a function or a wrapper class holds."""
    creator = creator_of(find_source(env.name))
    if not isinstance(creator, type):
        return creator is not None
    wraps = any(base is gymnasium.Wrapper or base.__module__.startswith("ale_py") for base in creator.__mro__)
    return wraps or hasattr(creator, "compute_reward")
