"""Measures of a run of several agents."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from open_spiel.python.algorithms import exploitability as best_responses
from open_spiel.python.policy import UniformRandomPolicy

import repertory
from measures.board_games import game_of
from measures.figure import Figure


def exploitability(run: Path) -> Iterator[Figure]:
    yield Figure("Exploitability", repertory.evaluate(run)["exploitability"], ".4f")


def nash_conv(run: Path) -> Iterator[Figure]:
    """The sum of what each player of an OpenSpiel game would gain by a best response, beside uniform play's."""
    game = game_of(run)
    yield Figure("NashConv", repertory.evaluate(run)["nash_conv"], ".3f")
    yield Figure("NashConv of uniform play", best_responses.nash_conv(game, UniformRandomPolicy(game)), ".3f")


def wins_against_random_play(run: Path, episodes: int = 1000) -> Iterator[Figure]:
    yield Figure("Won against random play", repertory.evaluate(run, episodes)["random/win_rate"], ".1%")


def beside_random_play(run: Path, module: str, episodes: int = 1000) -> Iterator[Figure]:
    """A team's return, beside that of random play in the PettingZoo environment of `module`."""
    yield Figure("Return", repertory.evaluate(run, episodes)["mean_return"], ".1f")
    env = importlib.import_module(module).parallel_env()
    returns = [0.0] * episodes
    for episode in range(episodes):
        env.reset(seed=episode)
        while env.agents:
            rewards = env.step({agent: env.action_space(agent).sample() for agent in env.agents})[1]
            returns[episode] += fmean(rewards.values())
    yield Figure("Return of random play", fmean(returns), ".1f")


def beside_untrained(run: Path, episodes: int = 1000) -> Iterator[Figure]:
    """Each policy's return, trained and untrained, against the other one, which is trained in both cases."""
    for label, checkpoint in (("trained", "latest"), ("untrained", 0)):
        for key, value in repertory.evaluate(run, episodes, checkpoint=checkpoint, against=run).items():
            if key.startswith("opponent/return/"):
                yield Figure(f"Return of {key.removeprefix('opponent/return/')}, {label}", value, ".1f")
