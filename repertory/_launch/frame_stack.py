"""Gives a new run on Atari a stack of frames, since one frame does not show what moves."""

from collections.abc import Collection
from contextlib import closing, suppress

import gymnasium
from msgspec.structs import replace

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


def with_frame_stack(settings: Settings, given: Collection[str]) -> Settings:
    """`settings` with the `env.history` that its Atari games need. `given` has the dotted keys that the user gave."""
    if "env.history" in given:
        return settings
    allow_users_modules(settings.env.id, settings.env.wrappers)
    histories = [history for env in settings.env.each() if (history := _history_for(env))]
    return replace(settings, env=replace(settings.env, history=max(histories))) if histories else settings


def _history_for(env: EnvSettings) -> int | None:
    """None unless the environment is an Atari game, and 1 if its wrappers stack frames."""
    with suppress(Exception):  # the launch reports why an environment cannot be built
        if kind_of(env.name) not in (Kind.REGISTERED, Kind.OWN) or is_batched(env):
            return None
        if not (is_atari(env) or _may_wrap_atari(env)):
            return None
        with keeping_global_generators(), closing(copy_builder(env, Reading(preprocesses_atari=True))()) as copy:
            if emulator_of(copy) is None:
                return None
            return 1 if any("Stack" in type(layer).__name__ for layer in layers(copy)) else ATARI_HISTORY
    return None


def _may_wrap_atari(env: EnvSettings) -> bool:
    """Only building it shows what a function or a wrapper class holds."""
    creator = creator_of(find_source(env.name))
    if not isinstance(creator, type):
        return creator is not None
    return any(base is gymnasium.Wrapper or base.__module__.startswith("ale_py") for base in creator.__mro__)
