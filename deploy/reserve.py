"""Disk space that a run sets aside, so that it can still say why it ended once the disk is full."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RESERVE_BYTES = 2**18


@contextmanager
def reserve(folder: Path) -> Iterator[None]:
    """Keep a file in `folder` until the block ends. Removing it makes room for the last status and log line."""
    path = folder / ".reserve"
    try:
        path.write_bytes(os.urandom(RESERVE_BYTES))  # random, so that no file system can compress it
        yield
    finally:
        path.unlink(missing_ok=True)
