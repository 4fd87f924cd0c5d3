"""The errors that are reported without a traceback."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A setting, file or request was refused. The message names the cause."""


class DamagedFileError(InputError):
    """A stored file is missing, or its contents cannot be decoded."""


class RunError(RuntimeError):
    """A run failed. The message holds the failing role's traceback."""


class StorageError(OSError):
    """The replay server could not write its journal."""


class PeerLostError(ConnectionError):
    """Another process of a role's group has gone."""


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Turn a `sys.exit` in the user's code into a RunError. An exit code of 0 would pass for a finished run."""
    try:
        yield
    except SystemExit as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise RunError(f"{place.filename}, line {place.lineno}, called sys.exit({error.code!r})") from error


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that does not exist, with the nearest that does."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name[:200], names, n=1):
        return InputError(f"unknown {kind} {name!r}. Did you mean {nearest[0]!r}?")
    choices = f". Choose from: {', '.join(names)}" if 0 < len(names) <= 20 else ""
    return InputError(f"unknown {kind} {name!r}{choices}")


def check_format(source: object, found: object, supported: int) -> None:
    """Refuse a stored file whose format this release does not know."""
    if found != supported:
        raise InputError(f"{source}: has format {found!r}, and this release reads format {supported}")
