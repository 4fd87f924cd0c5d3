"""Tells a team from other agents, by their rewards in random play."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from actors.environments.masks import flat_mask
from actors.environments.multi_agent.interface import MultiAgentEnv
from actors.environments.multi_agent.making import make_env, openspiel_env
from actors.environments.spaces.actions import Actions
from protocol.formats.spaces import Reading
from protocol.interfaces.task import Situation
from protocol.settings import EnvSettings
from protocol.transport.packing import Array

MAX_STEPS, MAX_SECONDS = 2000, 5.0
PIECE_STEPS = 100  # a longer game counts as several
ENOUGH_PIECES = 10  # in which something is paid
MAX_OWN_SHARE = 0.1  # of the variance between games, that the differences between the agents may have


def shares_rewards(settings: EnvSettings) -> bool:
    """Whether the agents' returns rise and fall together. False if random play earns nothing."""
    if game := openspiel_env(settings):
        kind = game.game.get_type()
        return len(game.agents) > 1 and bool(kind.utility == kind.Utility.IDENTICAL)
    with closing(make_env(settings)) as env:
        if len(env.agents) < 2:
            return False
        paid = list(
            islice((returns for returns in _random_returns(env, settings.name) if returns.any()), ENOUGH_PIECES)
        )
    return bool(paid and np.var(paid, axis=1).mean() <= MAX_OWN_SHARE * np.mean(paid, axis=1).var())


def _random_returns(env: MultiAgentEnv, name: str) -> Iterator[Array]:
    """Each agent's return in each game."""
    random, began = np.random.default_rng(0), time.monotonic()
    actions = [Actions(env.spaces(seat)[1], name, Reading(heads=True)) for seat in range(len(env.agents))]

    def choose(own: Actions, mask: Any) -> Any:
        legal = None if mask is None else flat_mask(mask, own, "the action mask")[None]
        return own.one(own.random(Situation(np.zeros(1), legal, np.ones(1, np.bool_)), random)[0])

    turn, returns, length = env.reset(0), np.zeros(len(actions)), 0
    for _ in range(MAX_STEPS):
        turn = env.step({seat: choose(actions[seat], mask) for seat, (_, mask) in turn.views.items()})
        length += 1
        for seat, reward in turn.rewards.items():
            returns[seat] += np.asarray(reward).item()
        if not turn.views or length == PIECE_STEPS:
            yield returns
            returns, length = np.zeros(len(actions)), 0
            if time.monotonic() - began > MAX_SECONDS:
                return
        if not turn.views:
            turn = env.reset(None)
