"""Keeps what a role prints in logs/NAME.log, at a bounded size."""

import os
import tempfile
from pathlib import Path

MAX_LOG_BYTES = 2 * 2**20
MAX_FORWARDED_BYTES = 2**16


def trim(log: Path) -> None:
    """Rotate a log that is too large into NAME.log.1. It is emptied in place, as libraries hold its descriptor."""
    if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
        log.with_suffix(".log.1").write_bytes(take(log, MAX_LOG_BYTES))


def take(log: Path, max_bytes: int = MAX_FORWARDED_BYTES) -> bytes:
    """Empty the file, and return its last `max_bytes`."""
    with log.open("rb+") as file:
        file.seek(max(0, log.stat().st_size - max_bytes))
        end = file.read(max_bytes)
        if end:
            file.truncate(0)
    return end


def anonymous_file() -> Path:
    """Return a log for a role on a host without the run folder. The file disappears with this process."""
    with tempfile.TemporaryFile() as file:
        return Path(f"/proc/self/fd/{os.dup(file.fileno())}")


def capture_output(log: Path) -> None:
    """Redirect this process's standard output and error to `log`, native libraries' included."""
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)


def append(log: Path, text: bytes) -> None:
    if text:
        with log.open("ab") as file:
            file.write(text)
        trim(log)
