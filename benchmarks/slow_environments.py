"""How much of the ideal rate one actor keeps when its copies wait, each step for another time."""

import math
import random
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import gymnasium
import numpy as np
import typer
from gymnasium.spaces import Box, Discrete

import repertory

SHORTEST, LONGEST = 0.01, 0.2
COPIES = 32
EPISODE_STEPS = 100


class Uneven(gymnasium.Env):
    """Each step sleeps for a time drawn anew, or if `steady` for one drawn for the copy. The times go to `log`."""

    observation_space = Box(-1, 1, (4,))

    def __init__(self, log: str, continuous: bool, steady: bool) -> None:
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.seconds = random.uniform(SHORTEST, LONGEST) if steady else 0
        self.log = tempfile.NamedTemporaryFile("w", buffering=1, dir=log, delete=False)  # noqa: SIM115

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> Any:
        seconds = self.seconds or random.uniform(SHORTEST, LONGEST)
        time.sleep(seconds)
        print(time.time(), seconds, file=self.log)
        self.steps += 1
        return self.np_random.uniform(-1, 1, 4).astype(np.float32), 1.0, False, self.steps == EPISODE_STEPS, {}

    def close(self) -> None:
        self.log.close()


def measure(preset: str, steady: bool, seconds: float) -> str:
    with tempfile.TemporaryDirectory() as name:
        log = Path(name, "log")
        log.mkdir()
        settings = {
            "env.kwargs": {"log": str(log), "continuous": preset == "sac", "steady": steady},
            "actors.count": 1,
            "actors.environments": COPIES,
            "evaluation.episodes": 0,
            "learner.compile": False,
        }
        if preset != "ppo":  # or the learner's speed would be measured
            settings["replay.samples_per_insert"] = 0 if preset == "r2d2" else 1
        run = repertory.train(preset, env=Uneven, out=Path(name, "run"), settings=settings, detach=True)
        try:
            while sum(file.stat().st_size > 0 for file in log.iterdir()) <= COPIES:
                if run.status()["state"] == "failed":
                    run.wait()  # raises the cause
                time.sleep(0.5)
            began = time.time()
            time.sleep(seconds)
            status = run.status()
        finally:
            run.stop()
        copies = [np.loadtxt(file, ndmin=2) for file in log.iterdir() if file.stat().st_size]
    slept = [own[(own[:, 0] > began) & (own[:, 0] <= began + seconds), 1] for own in copies]
    rate = sum(map(len, slept)) / seconds
    ideal = math.fsum(1 / own.mean() for own in slept if len(own))
    return f"{rate:.0f} of {ideal:.0f} steps/s, {rate / ideal:.0%}, with {status['env_steps']:,} steps in replay"


def main(
    preset: Annotated[list[str], typer.Option(help="Repeat it for several.")] = ("ppo", "sac", "dqn", "r2d2"),
    steady: Annotated[bool, typer.Option(help="Give each copy one time for all its steps.")] = False,
    seconds: Annotated[float, typer.Option(help="Length of each measurement.")] = 30,
) -> None:
    """One actor with 32 copies that sleep 10 to 200 ms a step. The ideal is that no copy ever waits for an action."""
    for one in preset:
        print(f"{one}: {measure(one, steady, seconds)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
