"""The rate that `scale auto` reaches from one actor, against the best fixed count, in a slow environment."""

import argparse
import time
from pathlib import Path

import repertory

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("--counts", type=int, nargs="+", default=[2, 4, 8, 16, 24], help="The fixed counts to try.")
parser.add_argument("--step-seconds", type=float, default=0.01, help="How long each step sleeps.")
parser.add_argument("--samples-per-insert", type=float, default=64, help="The learner's work for each step.")
parser.add_argument("--auto-seconds", type=float, default=120, help="The time that auto gets.")
parser.add_argument("--seconds", type=float, default=20, help="Length of each measurement.")
arguments = parser.parse_args()
settings = {
    "env.kwargs.seconds": arguments.step_seconds,
    "actors.environments": 4,
    "algorithm.chunk_length": 10,
    "replay.min_size": 100,
    "replay.samples_per_insert": arguments.samples_per_insert,
    "evaluation.episodes": 0,
    "stop.score": float("inf"),
    "stop.steps": 0,
}
run = repertory.train("dqn-cartpole", env="sleepy:Sleepy-v0", out=arguments.run, settings=settings, detach=True)


def scale(count: int) -> None:
    run.scale(count)
    while sum(actor["rate"] > 0 for actor in run.status()["actors"]) != count:
        if run.status()["state"] == "failed":
            run.wait()  # raises the cause
        time.sleep(0.5)
    time.sleep(5)


def measure() -> float:
    before = run.status()
    time.sleep(arguments.seconds)
    after = run.status()
    return (after["env_steps"] - before["env_steps"]) / (after["seconds"] - before["seconds"])


try:
    scale(1)
    began = run.status()["seconds"]
    run.scale("auto", max=max(arguments.counts))
    time.sleep(arguments.auto_seconds)
    auto = measure()
    time.sleep(arguments.auto_seconds)  # any oscillation shows among the changes
    changes = [f"{row['actors']} at {row['seconds'] - began:.0f} s" for row in run.metrics("scale")[1:]]
    print(f"auto: {auto:.0f} steps/s after {arguments.auto_seconds:g} s. It chose {', '.join(changes)}", flush=True)
    rates = []
    for count in sorted(arguments.counts, reverse=True):
        scale(count)
        rates.append(measure())
        print(f"{count} actors: {rates[-1]:.0f} steps/s", flush=True)
    print(f"auto reached {auto / max(rates):.0%} of the best fixed count's rate")
finally:
    run.stop()
