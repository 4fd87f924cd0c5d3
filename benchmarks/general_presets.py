"""Trains and scores the presets `ppo`, `sac` and `dqn`, untouched but for their budget of steps.

A run that is already in the folder is only scored. Flags that are not listed here go to `repertory train`.
"""

import argparse
import re
from pathlib import Path
from statistics import fmean

from commands import ask, train

AIMS = [  # preset, environment, steps, score
    ("ppo", "Hopper-v5", 3_000_000, 2600),
    ("ppo", "HalfCheetah-v5", 3_000_000, 4000),
    ("ppo", "Walker2d-v5", 3_000_000, 3500),
    ("ppo", "BipedalWalker-v3", 5_000_000, 250),
    ("ppo", "LunarLander-v3", 2_000_000, 240),
    ("ppo", "Taxi-v4", 1_000_000, 7),
    ("ppo", "Acrobot-v1", 1_000_000, -100),
    ("ppo", "Pendulum-v1", 1_000_000, -200),
    ("ppo", "CartPole-v1", 1_000_000, 475),
    ("ppo", "MiniGrid-DoorKey-5x5-v0", 1_000_000, 0.9),
    ("sac", "Hopper-v5", 1_000_000, 2300),
    ("sac", "HalfCheetah-v5", 1_000_000, 8000),
    ("sac", "Walker2d-v5", 1_000_000, 3500),
    ("sac", "Pendulum-v1", 50_000, -200),
    ("dqn", "LunarLander-v3", 500_000, 200),
    ("dqn", "Taxi-v4", 500_000, 7),
    ("dqn", "Acrobot-v1", 500_000, -100),
    ("dqn", "CartPole-v1", 500_000, 475),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the runs")
parser.add_argument("--only", default="", help="a regular expression that PRESET-ENVIRONMENT must contain")
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
arguments, flags = parser.parse_known_args()

for preset, environment, steps, aim in AIMS:
    if not re.search(arguments.only, f"{preset}-{environment}"):
        continue
    scores = []
    for seed in arguments.seeds:
        run = arguments.out / f"{preset}-{environment}-{seed}"
        if not run.exists():
            train(preset, run, "--env", environment, "--seed", str(seed), "--set", f"stop.steps={steps}", *flags)
        scores.append(ask("eval", run)["mean_return"])
        status = ask("status", run)
        print(f"  seed {seed}: {scores[-1]:.2f}, {status['env_steps']:,} steps, {status['updates']:,} updates")
    print(f"{preset} on {environment}: {fmean(scores):.2f}, with an aim of {aim}", flush=True)
