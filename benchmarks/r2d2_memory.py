"""What `r2d2` scores on two tasks that need memory, with its LSTM and without. Runs are serial, and so repeatable."""

import argparse
import itertools
import time
from pathlib import Path

import repertory

TASKS = {
    "recall": {"env.id": "Repertory/Recall-v0", "stop.steps": 40_000},
    "cartpole": {"env.id": "CartPole-v1", "env.wrappers": ["hidden_velocities:hide"], "stop.steps": 300_000},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a folder for the runs")
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
parser.add_argument("--lstm", nargs="+", type=int, default=[64, 0], help="units of the LSTM")
parser.add_argument("--seeds", nargs="+", type=int, default=[0])
parser.add_argument("--steps", type=int, help="environment steps of each run, in place of its task's")
arguments = parser.parse_args()

lines = []
for task, lstm, seed in itertools.product(arguments.tasks, arguments.lstm, arguments.seeds):
    settings = TASKS[task] | {"algorithm.lstm": lstm, "evaluation.episodes": 0}
    if arguments.steps:
        settings["stop.steps"] = arguments.steps
    began = time.process_time()
    run = repertory.train(
        "r2d2", out=arguments.out / f"{task}-{lstm}-{seed}", seed=seed, settings=settings, serial=True
    )
    seconds = time.process_time() - began
    result = repertory.evaluate(run, episodes=100)
    lines.append(
        f"{task}, lstm {lstm}, seed {seed}: {result['mean_return']:.2f} ± {result['std_return']:.2f}, "
        f"{result['env_steps']:,} steps, {result['step']:,} updates, {seconds:.0f} s of CPU"
    )
print("\n".join(lines))
