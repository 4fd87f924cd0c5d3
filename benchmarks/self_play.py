"""Trains and scores the preset `ppo-self-play`, untouched but for its minutes.

A run that is already in the folder is only scored. Flags that are not listed here go to `repertory train`.
"""

import argparse
import re
from pathlib import Path
from statistics import fmean

import pyspiel
from commands import ask, train
from mpe2 import simple_spread_v4
from open_spiel.python.algorithms.exploitability import nash_conv
from open_spiel.python.policy import UniformRandomPolicy

import repertory

EPISODES = 1000
THREE_PLAYER_KUHN = "kuhn_poker(players=3)"


def exploitability(run: Path) -> str:
    return f"exploitability {repertory.evaluate(run)['exploitability']:.4f}"


def beside_uniform_play(run: Path) -> str:
    game = pyspiel.load_game(THREE_PLAYER_KUHN)
    uniform = nash_conv(game, UniformRandomPolicy(game))
    return f"NashConv {repertory.evaluate(run)['nash_conv']:.3f}, and uniform play's is {uniform:.3f}"


def win_rate(run: Path) -> str:
    return f"wins {repertory.evaluate(run, EPISODES)['random/win_rate']:.1%} against random play"


def beside_random_play(run: Path) -> str:
    env = simple_spread_v4.parallel_env()
    returns = [0.0] * EPISODES
    for episode in range(EPISODES):
        env.reset(seed=episode)
        while env.agents:
            rewards = env.step({agent: env.action_space(agent).sample() for agent in env.agents})[1]
            returns[episode] += fmean(rewards.values())
    return f"return {repertory.evaluate(run, EPISODES)['mean_return']:.1f}, and random play's is {fmean(returns):.1f}"


def beside_untrained(run: Path) -> str:
    """Each policy's return against the other one, which is trained in both cases."""
    trained, untrained = (repertory.evaluate(run, EPISODES, checkpoint=which, against=run) for which in ("latest", 0))
    keys = [key for key in trained if key.startswith("opponent/return/")]
    return "; ".join(f"{key} {trained[key]:.1f}, and untrained {untrained[key]:.1f}" for key in keys)


CASES = {  # environment, minutes, score
    "kuhn": ("openspiel:kuhn_poker", 3, exploitability),
    "leduc": ("openspiel:leduc_poker", 30, exploitability),
    "three-player-kuhn": (f"openspiel:{THREE_PLAYER_KUHN}", 3, beside_uniform_play),
    "connect-four": ("pettingzoo:connect_four_v3", 5, win_rate),
    "spread": ("pettingzoo:simple_spread_v4", 10, beside_random_play),
    "tag": ("pettingzoo:simple_tag_v4", 5, beside_untrained),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the runs")
parser.add_argument("--only", default="", help=f"a regular expression that picks among {', '.join(CASES)}")
arguments, flags = parser.parse_known_args()

for name, (environment, minutes, score) in CASES.items():
    if not re.search(arguments.only, name):
        continue
    run = arguments.out / name
    if not run.exists():
        train("ppo-self-play", run, "--env", environment, "--minutes", str(minutes), *flags)
    status = ask("status", run)
    print(f"{name}: {score(run)}, after {status['env_steps']:,} steps and {status['updates']:,} updates", flush=True)
