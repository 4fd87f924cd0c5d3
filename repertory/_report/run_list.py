"""`repertory list`: the runs in a folder."""

import json
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec

from protocol.errors import InputError
from protocol.formats.metrics import format_score
from protocol.formats.run_folder import RunFolder
from repertory._launch.provenance import read_provenance
from repertory._launch.stored_run import open_run

HEADINGS = ("RUN", "STATE", "ALGORITHM", "ENV", "SEED", "STEPS", "TIME", "SCORE", "COMMIT")


def print_runs(folder: Path | None, as_json: bool) -> None:
    root = folder.expanduser() if folder else Path("runs")
    if folder and not root.is_dir():
        raise InputError(f"{folder} is not a folder")
    runs = [describe_run(run) for run in find_runs(root)]
    if as_json:
        print(json.dumps(msgspec.to_builtins(runs), indent=2))
    elif not runs:
        print(f"There is no run in {root}")
    else:
        rows = [HEADINGS, *map(_cells, runs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def find_runs(root: Path) -> list[RunFolder]:
    """The run folders at or below `root`, in order of their paths."""
    found = []
    for path, folders, files in os.walk(root):
        if "config.toml" in files and not {"status.json", "metrics.jsonl"}.isdisjoint(files):
            found.append(RunFolder(Path(path)))
            folders.clear()
        folders[:] = sorted(name for name in folders if not name.startswith("."))
    return found


def describe_run(folder: RunFolder) -> dict[str, Any]:
    """One entry of `list --json`. A run that cannot be read has the state "unreadable", and the reason."""
    try:
        config = open_run(folder.path).config
        status = folder.status()
        launches = read_provenance(folder)
    except InputError as error:
        return {"path": str(folder.path), "state": "unreadable", "reason": str(error)}
    return {
        "path": str(folder.path),
        "state": status.state,
        "reason": status.reason,
        "algorithm": config.get("algorithm", {}).get("name"),
        "env": config.get("env", {}).get("id"),
        "seed": config.get("seed"),
        "env_steps": status.env_steps,
        "updates": status.updates,
        "seconds": status.seconds,
        "score": status.score,
        "launches": launches,
    }


def _cells(run: dict[str, Any]) -> tuple[str, ...]:
    if run["state"] == "unreadable":
        return (run["path"], run["state"], *[""] * (len(HEADINGS) - 2))
    commit = run["launches"][-1].commit if run["launches"] else ""
    env = ", ".join(run["env"]) if isinstance(run["env"], list) else run["env"]
    score = "" if run["score"] is None else format_score(run["score"])
    time = timedelta(seconds=round(run["seconds"]))
    cells = (run["path"], run["state"], run["algorithm"], env, run["seed"], f"{run['env_steps']:,}", time)
    return (*map(str, cells), score, commit)
