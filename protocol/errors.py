"""The errors that are reported without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, file or request was refused. The message names the cause."""


class RunError(RuntimeError):
    """A run failed. The message holds the failing role's traceback."""


class StorageError(OSError):
    """The replay server could not write its journal."""


class PeerLostError(ConnectionError):
    """Another process of a role's group has gone."""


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
