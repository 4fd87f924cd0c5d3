"""What a role prints, in a file of bounded size."""

import os
import tempfile
from pathlib import Path

MAX_LOG_BYTES = 2 * 2**20
MAX_FORWARDED_BYTES = 2**16


def trim(log: Path) -> None:
    """In place, as libraries hold the descriptor. The end of what is cut stays in NAME.log.1."""
    if log.exists() and log.stat().st_size > MAX_LOG_BYTES:
        log.with_suffix(".log.1").write_bytes(take(log, MAX_LOG_BYTES))


def take(log: Path, most: int = MAX_FORWARDED_BYTES) -> bytes:
    """Empty the file, and return its end."""
    with log.open("rb+") as file:
        file.seek(max(0, log.stat().st_size - most))
        end = file.read(most)
        if end:
            file.truncate(0)
    return end


def nameless() -> Path:
    """For a role away from the run's folder: a file that goes when this process does."""
    with tempfile.TemporaryFile() as file:
        return Path(f"/proc/self/fd/{os.dup(file.fileno())}")


def capture_output(log: Path) -> None:
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)


def append(log: Path, text: bytes) -> None:
    if text:
        with log.open("ab") as file:
            file.write(text)
        trim(log)
