"""Opens the files of a live run so that together they are a run that can be resumed, however long they take to send.

A run replaces a file by a rename, or appends to it. So an open file, up to the size that it had, never changes.
"""

import errno
import io
import os
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import tomli_w

from protocol.formats.mirror import MIRRORED
from protocol.formats.run_folder import RunFolder
from protocol.secrets import redacted

# Tries to open a table's segments between two of its snapshots.
ATTEMPTS = 20


class OpenFile(NamedTuple):
    file: BinaryIO
    size: int
    version: tuple[int, ...] | None  # differs whenever the contents do. None if unknown


@contextmanager
def opened_files(folder: RunFolder, replay: bool) -> Iterator[dict[str, OpenFile]]:
    """Yield the files to mirror, by name. Each is opened after those that rely on it, so it is at least as new."""
    with ExitStack() as stack:
        files = _open(folder, [folder.path / "status.json"], stack)
        files |= _open(folder, folder.checkpoints.rglob("*"), stack)
        files |= _open(folder, [folder.checkpoint("latest")], stack)  # a listing can miss a name that is replaced
        if replay:
            for snapshot in folder.replay.glob("**/tables/*/snapshot"):
                files |= _open_table(folder, snapshot, stack)
            files |= _open(folder, folder.replay.rglob("*.json"), stack)
        rest = [folder.metrics, folder.learner_log, folder.episode, *folder.path.glob("tensorboard/*")]
        files |= _open(folder, [*rest, folder.path / "spaces.json", folder.path / "provenance.json"], stack)
        config = tomli_w.dumps(redacted(tomllib.loads(folder.config.read_text(encoding="utf-8-sig")))).encode()
        yield files | {folder.config.name: OpenFile(io.BytesIO(config), len(config), None)}


def _open(folder: RunFolder, paths: Iterable[Path], stack: ExitStack) -> dict[str, OpenFile]:
    """Open those of `paths` that are mirrored and still there. A link is left out, as it could lead to any file."""
    files = {}
    for path in paths:
        name = path.relative_to(folder.path).as_posix()
        if MIRRORED.fullmatch(name) and path.is_file() and not path.is_symlink():
            try:
                file = stack.enter_context(path.open("rb"))
            except FileNotFoundError:
                continue
            stat = os.fstat(file.fileno())
            files[name] = OpenFile(file, stat.st_size, (stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return files


def _open_table(folder: RunFolder, snapshot: Path, stack: ExitStack) -> dict[str, OpenFile]:
    """Open a snapshot, and segments that hold all its items. A segment is deleted only after a newer snapshot."""
    for _ in range(ATTEMPTS):
        files = _open(folder, [snapshot], stack)
        segments = _open(folder, sorted(snapshot.parent.glob("*.segment")), stack)
        if all(os.path.samestat(os.fstat(one.file.fileno()), snapshot.stat()) for one in files.values()):
            return files | segments
    raise OSError(errno.EAGAIN, "it changes faster than it can be opened", str(snapshot.parent))
