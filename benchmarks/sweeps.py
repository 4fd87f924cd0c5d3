"""Checks sweeps and reports end to end, with the installed command.

python benchmarks/sweeps.py grid      three seeds by two learning rates on Acrobot, killed halfway and run again
python benchmarks/sweeps.py search    twelve trials of one seed on LunarLander, against a deliberately poor start
python benchmarks/sweeps.py report    the time of a report of twenty runs
"""

import argparse
import csv
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from support.commands import REPERTORY, ask, metrics, train

STEPS = {"grid": 60_000, "search": 100_000, "report": 60_000}
NEW_SEEDS = (100, 101, 102)  # which neither the search nor its confirmation has used
POOR_START = ("--set=learner.learning_rate=1e-5", "--set=algorithm.gamma=0.9")


def runs_in(folder: Path) -> list[dict]:
    return ask("list", folder) if folder.exists() else []


def summary(folder: Path) -> list[dict[str, str]]:
    print((folder / "summary.csv").read_text(), end="")
    with (folder / "summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def finished(folder: Path) -> int:
    return sum(json.loads(path.read_text())["state"] == "finished" for path in folder.glob("*/status.json"))


def grid(out: Path, flags: list[str]) -> bool:
    vary = "--vary=learner.learning_rate=[1e-4, 1e-3]"
    command = [*REPERTORY, "sweep", "ppo", "--env=Acrobot-v1", "--seeds=3", vary, f"--out={out}", *flags]
    with subprocess.Popen(command) as sweep:
        while sweep.poll() is None and (finished(out) < 3 or len(list(out.glob("*/metrics.jsonl"))) == finished(out)):
            time.sleep(0.2)
        sweep.kill()
    print(f"Killed with {finished(out)} runs finished", flush=True)
    subprocess.run(command, check=True)
    states = [run["state"] for run in runs_in(out)]
    groups = (out / "report.html").read_text().count('type="checkbox" id="group-')
    rows = summary(out)
    for run in sorted(out.glob("trial-*")):
        print(run.name, "was evaluated at", *(row["env_steps"] for row in metrics(run, "evaluation")))
    print(f"{states.count('finished')} of {len(states)} runs finished, {len(rows)} rows, {groups} groups in the report")
    return states == ["finished"] * 6 and len(rows) == groups == 2


def search(out: Path, flags: list[str]) -> bool:
    common = ["--env=LunarLander-v3", *POOR_START, *flags]
    ranges = ["--vary=learner.learning_rate=[1e-5, 1e-2]", "--vary=algorithm.gamma=[0.9, 0.999]"]
    options = ["--trials=12", "--seeds=1", f"--out={out / 'sweep'}"]
    subprocess.run([*REPERTORY, "sweep", "ppo", *common, *ranges, *options], check=True)
    states = [row["state"] for row in summary(out / "sweep")]
    print(f"{len(states)} trials, {states.count('pruned')} stopped early")

    def mean_score(name: str, config: str, *options: str) -> float:
        scores = []
        for seed in NEW_SEEDS:
            train(config, out / f"{name}-{seed}", f"--seed={seed}", *options)
            scores.append(ask("eval", out / f"{name}-{seed}")["mean_return"])
        print(f"The {name} scores {fmean(scores):.1f}: {', '.join(f'{score:.1f}' for score in scores)}")
        return fmean(scores)

    start = mean_score("start", "ppo", *common)
    best = mean_score("best", str(out / "sweep/best.toml"), *flags)
    return len(states) == 12 and best > start


def report(out: Path, flags: list[str]) -> bool:
    """The twenty are copies of one run, with five seeds for each of four batch sizes in their configs."""
    train("ppo", out / "original", "--env=Acrobot-v1", "--set=learner.log_seconds=0.1", *flags)
    for index in range(20):
        config = Path(shutil.copytree(out / "original", out / "copies" / str(index))) / "config.toml"
        text = config.read_text().replace("seed = 0", f"seed = {index % 5}")
        config.write_text(text.replace("batch_size = 32", f"batch_size = {32 << index // 5}"))
    began = time.monotonic()
    cpu_before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([*REPERTORY, "report", out / "copies"], check=True)
    seconds = time.monotonic() - began
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before
    megabytes = (out / "copies/report.html").stat().st_size / 1e6
    print(f"A report of 20 runs: {seconds:.1f} s, {cpu:.1f} s of CPU, {megabytes:.1f} MB")
    return seconds < 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=STEPS)
    parser.add_argument("--steps", type=int, help="environment steps of each run")
    parser.add_argument("--ray", action="store_true", help="run on Ray instead of with --serial")
    parser.add_argument("--out", type=Path, help="keep the runs in this new folder")
    options = parser.parse_args()
    flags = [f"--set=stop.steps={options.steps or STEPS[options.check]}", *([] if options.ray else ["--serial"])]
    check = {"grid": grid, "search": search, "report": report}[options.check]
    with tempfile.TemporaryDirectory() as scratch:
        passed = check(options.out or Path(scratch, "runs"), flags)
    sys.exit(0 if passed else "FAILED")


if __name__ == "__main__":
    main()
