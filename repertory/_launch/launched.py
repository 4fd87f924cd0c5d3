"""The record of what this user has launched on this machine. It is outside run folders, which anyone can write.

It is a folder of empty files, each named by a hash, so that launches need no lock and the record gives nothing away.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from repertory._launch.named_code import Named, origin

_in_this_process: set[str] = set()  # for a home that cannot be written


def record_folder() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local/state") / "repertory/launched"


def record(named: Named) -> None:
    marks = [_mark(named, place) for place in {"", *_places(named)}]
    _in_this_process.update(marks)
    with suppress(OSError, RuntimeError):  # the latter if the user has no home
        folder = record_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for mark in marks:
            (folder / mark).touch()


def was_launched(named: Named) -> bool:
    marks = [_mark(named, place) for place in _places(named)]
    if _in_this_process.intersection(marks):
        return True
    try:
        return any((record_folder() / mark).exists() for mark in marks)
    except (OSError, RuntimeError):
        return False


def _places(named: Named) -> list[str]:
    """What tells the module from another of its name, as in a downloaded project: its path, or one file's contents."""
    place = origin(named.module) if named.module else ""
    if not Path(place).is_absolute():
        return [place]
    path = Path(place).resolve()
    places = [str(path)]
    if path.stem != "__init__":
        with suppress(OSError):
            places.append(hashlib.sha256(path.read_bytes()).hexdigest())
    return places


def _mark(named: Named, place: str) -> str:
    return hashlib.sha256(json.dumps([named.key, named.text, named.context, place]).encode()).hexdigest()
