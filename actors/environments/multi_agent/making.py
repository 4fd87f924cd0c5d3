"""Tells which environments have several agents, and builds one copy of such an environment."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Discrete

from actors.environments.contract import ContractError, refusing_kwargs
from actors.environments.ids import Kind, kind_of, without_prefix
from actors.environments.multi_agent import pettingzoo
from actors.environments.multi_agent.interface import MultiAgentEnv, Turn
from actors.environments.multi_agent.state import StateSource
from actors.environments.one_copy import has_several_agents
from actors.environments.registry import find_source, find_wrapper
from actors.environments.simulators import is_batched, keep_if_batched
from protocol.errors import InputError
from protocol.formats.spaces import State
from protocol.process.variables import with_variables
from protocol.settings import EnvSettings

if TYPE_CHECKING:
    from actors.environments.multi_agent.openspiel import OpenSpielEnv

MAX_DEALS = 100  # chance alone may end a game, and then another is dealt
TURN = "turn"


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
    with refusing_kwargs(name):
        env = creator(**with_variables(settings.kwargs))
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
    if isinstance(source, EnvSpec) or kind_of(name) is Kind.ENVPOOL or is_batched(settings):
        return False
    if isinstance(source, type):
        return has_several_agents(source)
    # Only calling a function shows what it builds. If that fails, the launch reports the cause.
    with suppress(Exception):
        env = source(**with_variables(settings.kwargs))
        if keep_if_batched(settings, env):
            return False
        if hasattr(env, "close"):
            env.close()
        return has_several_agents(env)
    return False


class GameCopy(gymnasium.Env[Any, Any]):
    """Lets `Copies` hold an environment with several agents, and so rebuild one that raises.

    It takes the seats' actions as its action, and gives the whole `Turn` as `info[TURN]`. All else is a placeholder.
    It never reports an end, so `Copies` leaves it to its owner to begin the next game.
    """

    observation_space = Discrete(1)
    action_space = Discrete(1)

    def __init__(self, settings: EnvSettings, state: State | None = None) -> None:
        self.game = make_env(settings)
        self._source = StateSource(self.game, state) if state else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        for _ in range(MAX_DEALS):
            turn = self.game.reset(seed)
            if turn.views:
                return 0, self._info(turn, begins=True)
            seed = None
        raise ContractError("has no agent that acts after `reset`")

    def step(self, action: Mapping[int, Any]) -> tuple[int, float, bool, bool, dict[str, Any]]:
        return 0, 0.0, False, False, self._info(self.game.step(action))

    def _info(self, turn: Turn, begins: bool = False) -> dict[str, Any]:
        if self._source:
            turn.state = self._source.after(turn, begins)
        return {TURN: turn}

    def close(self) -> None:
        self.game.close()
