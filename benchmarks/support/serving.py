"""Starts a replay server in a process of its own, with the journal and encryption on, and fills it."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from support.commands import REPERTORY
from support.steps import Steps


@contextmanager
def served(folder: Path | None = None, shards: int = 1, **table: Any) -> Iterator[tuple[Path, psutil.Process]]:
    """Serve one table, `steps`, with these settings. Yields the server's folder and its process."""
    with tempfile.TemporaryDirectory() as scratch:
        tables, folder = Path(scratch, "tables.toml"), folder or Path(scratch)
        tables.write_text(tomli_w.dumps({"tables": {"steps": table}}))
        command = [*REPERTORY, "serve", str(tables), "--dir", str(folder), "--shards", str(shards)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            assert server.stdout
            try:
                next(line for line in server.stdout if line.startswith(b"Serving"))
                yield folder, psutil.Process(server.pid)
            finally:
                server.terminate()


def fill(replay: Any, server: psutil.Process, steps: Steps, count: int, chunk: int = 100) -> float:
    """Insert `steps` repeatedly, up to `count` in all. Returns the growth of the server's resident bytes per step."""
    length = len(steps["action"])

    def insert() -> int:
        for start in range(0, length, chunk):
            replay.add("steps", {name: column[start : start + chunk] for name, column in steps.items()})
        replay.flush()
        return length

    insert()
    before = server.memory_info().rss
    inserted = sum(insert() for _ in range(count // length))
    return (server.memory_info().rss - before) / inserted
