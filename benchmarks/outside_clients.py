"""Eight outside clients, of which one is killed every 30 s, train a run to a score. So do its own actors."""

import multiprocessing
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import typer

import repertory

CLIENTS = 8
KILL_SECONDS = 30
PENDULUM = {
    "observation": {"type": "Box", "low": [-1, -1, -8], "high": [1, 1, 8]},
    "actions": {"type": "Box", "low": [-2], "high": [2]},
}
TASKS = {
    "ppo": ("CartPole-v1", 475, {"observation": {"type": "Box", "shape": [4]}, "actions": 2}),
    "sac": ("Pendulum-v1", -200, PENDULUM),
}


def play(name: str, access: Path) -> None:
    simulator = gymnasium.make(name)
    with suppress(TimeoutError), repertory.connect(access) as client:
        while True:
            with client.episode() as episode:
                action = episode.start(simulator.reset()[0])
                while not any((result := simulator.step(action))[2:4]):
                    action = episode.step(*result[:2])
                episode.end(*result[:2], terminated=result[2])


def serve(run, name: str) -> int:
    """Keep the clients playing until the run ends. Returns how many were killed."""

    def start():
        client = multiprocessing.get_context("spawn").Process(target=play, args=(name, run.path / "connection.json"))
        client.start()
        return client

    while run.status()["state"] == "starting":
        time.sleep(0.1)
    clients, kills, began = [start() for _ in range(CLIENTS)], 0, time.monotonic()
    try:
        while run.status()["state"] in ("waiting", "training"):
            time.sleep(0.2)
            if time.monotonic() > began + KILL_SECONDS * (kills + 1):
                clients.pop(random.randrange(CLIENTS)).kill()
                clients.append(start())
                kills += 1
    finally:
        for client in clients:
            client.kill()
    return kills


def main(presets: list[str], seed: int = 0, every: int = 0) -> None:
    """The steps are those of the weights that reach the score. `--every` is `evaluation.every`."""
    for preset in presets:
        name, score, spaces = TASKS[preset]
        settings = {"seed": seed, "stop.score": score, "evaluation.every": every or (8192 if preset == "ppo" else 1000)}
        with tempfile.TemporaryDirectory() as scratch:
            usual = repertory.train(preset, env=name, out=Path(scratch, "usual"), settings=settings, serial=True)
            settings |= {"env.id": "Repertory/Outside-v0", "env.kwargs": spaces}
            outside = repertory.train(preset, out=Path(scratch, "outside"), settings=settings, detach=True)
            try:
                kills = serve(outside, name)
            finally:
                outside.stop()
            for label, run in (("its own actors", usual), (f"clients, with {kills} killed", outside)):
                last = run.metrics("evaluation")[-1]
                print(f"{preset} with {label}: {last['mean_return']:.0f} after {last['env_steps']:,} steps", flush=True)


if __name__ == "__main__":
    typer.run(main)
