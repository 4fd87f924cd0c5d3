"""How PPO and self-play scale with their actors, where each step sleeps for 5 ms and an actor takes them in turn."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from races import first_row
from scaling import rate_with, scale
from support.commands import score_line, scratch_training
from support.subcommands import run_one_of

import repertory

IN_TURN = {"actors.concurrent": False}
ENDLESS = IN_TURN | {"stop.steps": 0, "evaluation.episodes": 0}
SIZING_SECONDS = 25
SLOW = {"ppo": "support.sleeping:lander", "ppo-self-play": "support.sleeping:spread"}


@contextmanager
def live_run(preset: str, settings: dict[str, Any], actors: int = 1) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as scratch:
        run = repertory.train(preset, env=SLOW[preset], actors=actors, out=scratch, settings=settings, detach=True)
        try:
            yield run
        finally:
            run.stop()


def rates(preset: str = "ppo", count: int = 16, seconds: float = 20, step_seconds: float = 0.005) -> None:
    """Steps per second with one actor, and after `scale` with --count."""
    with live_run(preset, ENDLESS | {"env.kwargs.seconds": step_seconds, "learner.compile": False}) as run:
        one = rate_with(run, 1, seconds, by_reports=True)
        scale(run, count)
        time.sleep(SIZING_SECONDS)
        print(f"ratio: {rate_with(run, count, seconds) / one:.2f}")
        print({name: run.status()[name] for name in ("bottleneck", "copies", "batch_size")})


def straggler(seconds: float = 20) -> None:
    """The rate of seven actors, and with an eighth whose steps take ten times as long."""
    with (
        tempfile.TemporaryDirectory() as slow_pids,
        live_run("ppo", ENDLESS | {"env.kwargs.slow": slow_pids, "learner.compile": False}, 7) as run,
    ):
        seven = rate_with(run, 7, seconds)
        scale(run, 8)
        Path(slow_pids, str(run.status()["actors"][-1]["pid"])).touch()
        print(f"ratio: {rate_with(run, 8, seconds) / seven:.2f}")
        print("each actor's steps/s:", [round(actor["rate"]) for actor in run.status()["actors"]])


def race(seeds: int = 3, count: int = 16) -> None:
    """From the command to 200 on LunarLander. For one actor, its steps are found without the sleep."""
    for seed in range(seeds):
        common = f"env.id={SLOW['ppo']} actors.concurrent=false seed={seed} learner.log_seconds=1"
        began = time.monotonic()
        with scratch_training("ppo", f"{common} actors.count={count}") as training:
            steps = first_row(*training, "mean_return", 200)["env_steps"]
            seconds = time.monotonic() - began
        # The sizes that the launch chooses for one actor.
        one = "env.kwargs.seconds=0 actors.count=1 actors.environments=8 learner.batch_size=16"
        with scratch_training("ppo", f"{common} {one}") as training:
            alone = first_row(*training, "mean_return", 200)["env_steps"]
        print(f"seed {seed}: {count} actors {seconds:.0f} s and {steps:,} steps, one {alone:,} steps", flush=True)


def rescaled(seed: int = 0, middle: int = 16, steps: int = 400_000, growth: int = 8, sleep: float = 0.001) -> None:
    """The final score with two actors, and --middle of them in the middle third."""
    settings = {"env.kwargs.seconds": sleep, "stop.steps": steps, "seed": seed, "learner.max_batch_growth": growth}
    with live_run("ppo", ENDLESS | settings, 2) as run:
        for third, count in enumerate((middle, 2), start=1):
            while run.status()["env_steps"] < third * steps / 3:
                time.sleep(0.1)
            run.scale(count)
        run.wait()
        lag = max(row["unroll_lag"] for row in run.metrics("learner"))
        copies = [row["copies"] for row in run.metrics("resize")]
        print(f"seed {seed}, copies {copies}, mean lag up to {lag:.1f}: {score_line(run.path)}")


if __name__ == "__main__":
    run_one_of(__doc__, rates, straggler, race, rescaled)
