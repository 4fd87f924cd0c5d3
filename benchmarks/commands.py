"""Runs the installed `repertory` command as a user would."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

REPERTORY = [sys.executable, "-P", "-m", "repertory"]


def start_training(preset: str, out: Path, *flags: str) -> "subprocess.Popen[bytes]":
    return subprocess.Popen([*REPERTORY, "train", preset, "--out", str(out), *flags], stdout=subprocess.DEVNULL)


@contextmanager
def scratch_training(preset: str, settings: str) -> Iterator[tuple[Path, "subprocess.Popen[bytes]"]]:
    """Train in a temporary folder until the block ends. Yields the folder and the process once there are metrics."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch)
        process = start_training(preset, run, *(f"--set={one}" for one in settings.split()))
        try:
            while not (run / "metrics.jsonl").exists():
                if process.poll() is not None:
                    sys.exit(f"{preset} ended before its first update")
                time.sleep(0.02)
            yield run, process
        finally:
            process.terminate()
            process.wait()


def train(preset: str, out: Path, *flags: str) -> float:
    """Train until the run ends. Returns the command's wall time in seconds."""
    began = time.monotonic()
    if start_training(preset, out, *flags).wait():
        sys.exit(f"the run in {out} failed")
    return time.monotonic() - began


def ask(command: str, run: Path) -> Any:
    """The parsed output of `repertory COMMAND RUN --json`, for `status` or `eval`."""
    return json.loads(subprocess.check_output([*REPERTORY, command, str(run), "--json"]))


def metrics(run: Path, kind: str) -> list[dict[str, Any]]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]


def cost_line(run: Path, seconds: float) -> str:
    status = ask("status", run)
    return f"{seconds:.1f} s, {status['env_steps']:,} steps, {status['updates']:,} updates"


def score_line(run: Path, seconds: float) -> str:
    """Evaluate `latest`, and describe each task's score and what the run cost."""
    result = ask("eval", run)
    scores = [
        f"{task} {own['mean_return']:.2f} ± {own['std_return']:.2f} over {own['episodes']} episodes".lstrip()
        for task, own in result.get("tasks", {"": result}).items()
    ]
    return ", ".join([*scores, cost_line(run, seconds)])
