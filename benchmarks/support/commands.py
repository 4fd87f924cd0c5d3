"""Runs the installed `repertory` command as a user would."""

import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BENCHMARKS = Path(__file__).absolute().parents[1]
REPERTORY = [sys.executable, "-P", "-m", "repertory"]


def set_flags(settings: Mapping[str, Any]) -> list[str]:
    """A `--set` for each dotted key. JSON spells these values as TOML does, but for infinity."""
    return [f"--set={key}={json.dumps(value).replace('Infinity', 'inf')}" for key, value in settings.items()]


def start_training(preset: str, out: Path, *flags: str) -> "subprocess.Popen[bytes]":
    """Start `repertory train`, which can import the environments of support/."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(BENCHMARKS)]))
    command = [*REPERTORY, "train", preset, "--out", str(out), *flags]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"PYTHONPATH": path})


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
    """The parsed output of `repertory COMMAND RUN --json`, for `status`, `eval` or `list`."""
    return json.loads(subprocess.check_output([*REPERTORY, command, str(run), "--json"]))


def metrics(run: Path, kind: str) -> list[dict[str, Any]]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]


def env_settings(run: Path) -> dict[str, Any]:
    return tomllib.loads((run / "config.toml").read_text(encoding="utf-8"))["env"]


def score_line(run: Path) -> str:
    """Evaluate `latest`, and describe its score and what the run cost."""
    result, status = ask("eval", run), ask("status", run)
    return (
        f"{result['mean_return']:.2f} ± {result['std_return']:.2f} over {result['episodes']} episodes, "
        f"{status['seconds']:.0f} s, {status['env_steps']:,} steps, {status['updates']:,} updates"
    )
