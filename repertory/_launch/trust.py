"""Refuses what a stored config names, unless this user has launched it, names it again, or trusts the folder.

The record of what the user has launched on this machine is outside run folders, which anyone can write. It is a folder
of empty files, each named by a hash, so that launches need no lock and the record gives nothing away.
"""

import hashlib
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from actors.environments.ids import GIVEN
from protocol.errors import InputError
from protocol.secrets import VARIABLE, is_variable, leaves
from protocol.settings import Settings
from repertory._launch.named_code import PARTS, Named, Part, named_by, origin


@dataclass(frozen=True)
class _Consent:
    """What the command, or the call of the API, that is under way has said."""

    everything: bool = False
    texts: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()


_NONE = _Consent()
_consent = ContextVar("consent", default=_NONE)
_in_this_process: set[str] = set()  # the record of launches, for a home that cannot be written


@contextmanager
def trusting(everything: bool, *given: object) -> Iterator[None]:
    """Inside the block, stored runs may name `everything`, or else what the user's own arguments, `given`, name."""
    values = [value for _, value in leaves(given)]
    texts = frozenset(value for value in values if isinstance(value, str))
    variables = frozenset(str(value[VARIABLE]) for value in values if is_variable(value))
    token = _consent.set(_Consent(everything, texts, variables))
    try:
        yield
    finally:
        _consent.reset(token)


def trusts_everything() -> bool:
    return _consent.get().everything


def is_trusted(named: Named) -> bool:
    consent = _consent.get()
    if consent.everything or named.text in (consent.variables if named.variable else consent.texts):
        return True
    return _is_given(named) or _was_launched(named)


def check_trusted(folder: Path, settings: Iterable[Settings], used: Collection[Part] = PARTS) -> None:
    """Refuse `settings` from `folder` if the parts that are about to be `used` name anything untrusted."""
    untrusted = [named for one in settings for named in named_by(one) if not is_trusted(named)]
    if any(named.key.startswith(tuple(used)) for named in untrusted):
        names = "".join(f"  {line}\n" for line in dict.fromkeys(map(str, untrusted)))
        raise InputError(
            f"{folder} names what you have not launched on this machine, and opening it could run any code:\n{names}"
            "If you made it, or trust who did, add --trust, or in Python trust=True"
        )


def record_launched(settings: Settings) -> None:
    """Let this user open any run that names what `settings` name."""
    for named in named_by(settings):
        if not _is_given(named) or _stands_for_itself(named):
            record_named(named)


def _is_given(named: Named) -> bool:
    """Whether the user's own class or function takes this name's place, so that nothing is imported for it."""
    return named.key == "env.id" and named.text in GIVEN


def _stands_for_itself(named: Named) -> bool:
    """Whether a given environment has its own name, and not that of another, which it replaces and nobody has run."""
    creator = GIVEN[named.text]
    name = named.text.rpartition(":")[2]
    with suppress(AttributeError):
        return attrgetter(name)(sys.modules.get(named.module)) is creator
    return "<" in name and named.module in sys.modules  # such as a lambda's, which leads to nothing in its module


def _record_folder() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local/state") / "repertory/launched"


def record_named(named: Named) -> None:
    marks = [_mark(named, place) for place in {"", *_places(named)}]
    _in_this_process.update(marks)
    with suppress(OSError, RuntimeError):  # the latter if the user has no home
        folder = _record_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for mark in marks:
            (folder / mark).touch()


def _was_launched(named: Named) -> bool:
    marks = [_mark(named, place) for place in _places(named)]
    if _in_this_process.intersection(marks):
        return True
    try:
        return any((_record_folder() / mark).exists() for mark in marks)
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
