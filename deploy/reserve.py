"""Disk space that a run sets aside, so that it can still say why it ended once the disk is full."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RESERVE_BYTES = 2**18


@contextmanager
def reserve(folder: Path) -> Iterator[None]:
    path = folder / ".reserve"
    try:
        path.write_bytes(os.urandom(RESERVE_BYTES))  # which no file system can compress
        yield
    finally:
        path.unlink(missing_ok=True)
