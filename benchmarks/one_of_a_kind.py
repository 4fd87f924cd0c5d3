"""SAC learns Pendulum on a simulator in another process, which takes one client, and sometimes drops or hangs."""

import sys
import tempfile
from pathlib import Path

import typer
from support.commands import metrics, score_line, set_flags, train
from support.rig import running_rig

DROPS, HANGS = 1 / 2000, 1 / 20_000  # at each step, of episodes of 200
SETTINGS = {"env.instances": 1, "patience": 5, "stop.steps": 50_000}


def main(serial: bool = False, seed: int = 0, changes: list[str] = typer.Option([], "--set")) -> None:  # noqa: B008
    with running_rig("Pendulum-v1", DROPS, HANGS) as rig, tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch)
        flags = [*set_flags(SETTINGS | rig.settings | {"seed": seed}), *(f"--set={one}" for one in changes)]
        train("sac", run, *flags, *(["--serial"] if serial else []))
        for row in metrics(run, "evaluation"):
            print(f"{row['env_steps']:>8,} steps: {row['mean_return']:8.1f} over {row['episodes']} episodes")
        print(f"The simulator counted {rig.counts}, and the run {len(metrics(run, 'restart'))} restarts")
        print(score_line(run))
        if rig.counts["second_clients"]:
            sys.exit("a second client tried to connect")


if __name__ == "__main__":
    typer.run(main)
