"""Environment steps per second with one actor and with eight, on an environment that sleeps, with no rate limiter."""

import argparse
import time
from pathlib import Path

import repertory

SECONDS = 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
settings = {"replay.samples_per_insert": 0, "evaluation.episodes": 0, "stop.score": float("inf"), "stop.steps": 0}
settings |= {"actors.environments": 4, "algorithm.chunk_length": 10, "replay.min_size": 100}
run = repertory.train(
    "dqn-cartpole", env="sleepy:Sleepy-v0", out=parser.parse_args().run, settings=settings, detach=True
)
try:
    rates = {}
    for count in (1, 8):
        run.scale(count)
        while sum(actor["rate"] > 0 for actor in run.status()["actors"]) != count:
            time.sleep(0.5)
        time.sleep(3)
        before = run.status()
        time.sleep(SECONDS)
        after = run.status()
        rates[count] = (after["env_steps"] - before["env_steps"]) / (after["seconds"] - before["seconds"])
        print(f"{count} actors: {rates[count]:.0f} steps/s", flush=True)
    print(f"ratio: {rates[8] / rates[1]:.2f}")
finally:
    run.stop()
