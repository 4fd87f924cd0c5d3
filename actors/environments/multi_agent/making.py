"""Tells which environments have several agents, and builds one copy of such an environment."""

from contextlib import suppress
from typing import TYPE_CHECKING

from gymnasium.envs.registration import EnvSpec

from actors.environments.building import has_several_agents
from actors.environments.ids import Kind, kind_of, without_prefix
from actors.environments.multi_agent import pettingzoo
from actors.environments.multi_agent.turns import MultiAgentEnv
from actors.environments.registry import find_source, find_wrapper
from protocol.errors import InputError
from protocol.settings import EnvSettings
from protocol.variables import with_variables

if TYPE_CHECKING:
    from actors.environments.multi_agent.openspiel import OpenSpielEnv


def openspiel_env(settings: EnvSettings) -> "OpenSpielEnv | None":
    """The OpenSpiel game that `env.id` names, or None. OpenSpiel is imported only for a run that needs it."""
    if kind_of(settings.name) is not Kind.OPENSPIEL:
        return None
    from actors.environments.multi_agent.openspiel import OpenSpielEnv

    if settings.wrappers:
        raise InputError("env.wrappers must be empty for an OpenSpiel game")
    return OpenSpielEnv(settings)


def make_env(settings: EnvSettings) -> MultiAgentEnv:
    """Build what `env.id` names."""
    if game := openspiel_env(settings):
        return game
    name = settings.name
    creator = find_source(name)
    if isinstance(creator, EnvSpec):
        raise InputError(f"environment {name!r} has a single agent, so it cannot play itself. Use the preset `ppo`")
    try:
        env = creator(**with_variables(settings.kwargs))
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise InputError(f"environment {name!r} does not take these env.kwargs: {error}") from None
    for wrapper, arguments in map(find_wrapper, settings.wrappers):
        env = wrapper(env, **with_variables(arguments))
    return pettingzoo.adapt(name, env)


def needs_self_play(settings: EnvSettings) -> bool:
    """Whether only an algorithm that `takes_agents` can play the environment."""
    name = settings.name
    if kind_of(name) is Kind.OPENSPIEL:
        from actors.games import openspiel

        game = openspiel.load_any(without_prefix(name), with_variables(settings.kwargs))
        return bool(openspiel.why_unsupported(game))
    if kind_of(name) is Kind.PETTINGZOO:
        return True
    source = find_source(name)
    if isinstance(source, EnvSpec):
        return False
    if isinstance(source, type):
        return has_several_agents(source)
    # Only calling a function shows what it builds. If that fails, the launch reports the cause.
    with suppress(Exception):
        env = source(**with_variables(settings.kwargs))
        if hasattr(env, "close"):
            env.close()
        return has_several_agents(env)
    return False
