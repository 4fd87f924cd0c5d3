"""How long a CartPole preset takes to end by itself, and what its `latest` then scores.

Flags that are not listed here go to `repertory train`.
"""

import argparse
from pathlib import Path

from commands import metrics, score_line, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the runs")
parser.add_argument("--preset", default="dqn-cartpole")
parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
arguments, flags = parser.parse_known_args()

for seed in arguments.seeds:
    run = arguments.out / f"cartpole-{seed}"
    seconds = train(arguments.preset, run, "--seed", str(seed), *flags)
    solved = [f"{row['env_steps']:,}" for row in metrics(run, "evaluation") if row["mean_return"] >= 475]
    print(f"seed {seed}: {score_line(run, seconds)}; steps to 475: {solved[0] if solved else 'never'}", flush=True)
