"""The errors that Repertory reports by their message alone, and helpers that word the common ones."""

import difflib
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from protocol.secrets import redacted_text


class _Redacted(Exception):
    """An error whose message may quote a user's settings, or another error that does."""

    def __str__(self) -> str:
        return redacted_text(super().__str__())


class InputError(_Redacted, ValueError):
    """A setting, file or request was refused. The message names the cause."""


class DamagedFileError(InputError):
    """A stored file is missing, or its contents cannot be decoded."""


class RunError(_Redacted, RuntimeError):
    """A run failed. The message holds the failing role's traceback."""


class HangError(RunError):
    """Raised inside a call that has made no progress for `patience` seconds."""


class StorageError(OSError):
    """The replay server could not write its journal."""


class PeerLostError(ConnectionError):
    """Another learner of a data-parallel run has died or stopped answering."""


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Turn a `sys.exit` in the user's code into a RunError. An exit code of 0 would pass for a finished run."""
    try:
        yield
    except SystemExit as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise RunError(f"{place.filename}, line {place.lineno}, called sys.exit({error.code!r})") from error


def redacted_traceback(error: BaseException) -> str:
    return redacted_text("".join(traceback.format_exception(error)).rstrip())


def redact_tracebacks() -> None:
    """Mask secrets in the traceback with which this process may end. Only for processes of our own."""

    def show(kind: type[BaseException], error: BaseException, place: object) -> None:
        print(redacted_traceback(error), file=sys.stderr)

    sys.excepthook = show


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for an unknown name. It suggests the closest `known` name, or else lists them if they are few."""
    names = sorted(known)
    by_lower_case = {one.lower(): one for one in names}
    abbreviated = [one for one in by_lower_case if _initials(one) == name.lower()]
    if nearest := abbreviated or difflib.get_close_matches(name[:200].lower(), by_lower_case, n=1):
        return InputError(f"unknown {kind} {name!r}. Did you mean {by_lower_case[nearest[0]]!r}?")
    choices = f". Choose from: {', '.join(names)}" if 0 < len(names) <= 20 else ""
    return InputError(f"unknown {kind} {name!r}{choices}")


def _initials(name: str) -> str:
    """Such as `learner.lr` for `learner.learning_rate`."""
    section, dot, last = name.rpartition(".")
    return section + dot + "".join(word[:1] for word in last.split("_"))


def check_format(source: object, found: object, newest: int) -> None:
    """Refuse the stored file `source` unless its format version, `found`, is one from 1 to `newest`."""
    if found not in range(1, newest + 1):
        known = "format 1" if newest == 1 else f"formats 1 to {newest}"
        raise InputError(f"{source}: has format {found!r}, and this release reads {known}")
