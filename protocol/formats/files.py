"""Atomic writes, versioned JSON files, and file locks that end with their process."""

import fcntl
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from protocol.errors import DamagedFileError, InputError, check_format

T = TypeVar("T")

# The file behind each descriptor that has held a lock. Its owner may have closed it since.
_locks: dict[int, os.stat_result] = {}
GITIGNORE = ".gitignore"
# The logs hold whatever a user's own code has printed.
KEPT_OUT_OF_GIT = ("keys.json", "connection.json", "control.json", ".*.partial", "logs/", "wandb/")


class _Versioned(msgspec.Struct):
    format: int


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    """Replace a file so that readers see all of the old or all of the new. If `durable`, even after a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW  # somebody else's folder may hold a link there
    try:
        with os.fdopen(os.open(partial, flags, mode), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of files, to the disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: object, *, mode: int = 0o644, durable: bool = True) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n", mode=mode, durable=durable)


def read_json(path: Path, kind: type[T], version: int) -> T:
    """Read a JSON object as `kind`. Its `format` is at most `version`. A missing or bad file is a DamagedFileError."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        check_format(path, msgspec.json.decode(text, type=_Versioned).format, version)
        return msgspec.json.decode(text, type=kind)
    except FileNotFoundError as error:
        raise DamagedFileError(f"{path}: {error.strerror}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedFileError(f"{path}: cannot be read: {error}") from None


def lock(path: Path, holder: str, patience: float = 1.0) -> int:
    """Lock `path` until the returned descriptor is closed or the process dies.

    If it stays locked for `patience` seconds, raise an InputError that names `holder` as the folder's user.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    deadline = time.monotonic() + patience  # retry, since `is_locked` takes the lock for an instant
    while not _try_lock(descriptor, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            os.close(descriptor)
            raise InputError(f"{path.parent} is in use by {holder}")
        time.sleep(0.02)
    keep_from_children(descriptor)
    return descriptor


def keep_from_children(descriptor: int) -> None:
    """Let no child hold this lock, unless it is passed on by name. One that outlived its parent would keep it."""
    os.set_inheritable(descriptor, False)
    _locks[descriptor] = os.fstat(descriptor)


def _drop_locks() -> None:
    """In a forked child: point each lock's descriptor at /dev/null, so that its owner may still close it."""
    for descriptor, file in _locks.items():
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), file):
                null = os.open(os.devnull, os.O_RDONLY)
                os.dup2(null, descriptor, inheritable=False)
                os.close(null)
    _locks.clear()


os.register_at_fork(after_in_child=_drop_locks)


def is_locked(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return not _try_lock(file.fileno(), fcntl.LOCK_SH)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def keep_out_of_git(folder: Path, more: Iterable[str] = ()) -> None:
    """Have git ignore the files with keys in `folder`, and `more`. Lines that the user has added stay."""
    path = folder / GITIGNORE
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    if missing := [name for name in (*KEPT_OUT_OF_GIT, *more) if name not in lines]:
        write_atomically(path, "".join(f"{line}\n" for line in lines + missing).encode(), durable=False)
