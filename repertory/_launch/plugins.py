"""Imports the classes that settings name as `module:Name`."""

from typing import TypeVar

from protocol.errors import InputError
from protocol.users_modules import import_users_module

T = TypeVar("T")


def find_class(path: str, base: type[T], what: str) -> type[T]:
    """Import the subclass of `base` that `path` names. `what` is its noun in errors, such as "algorithm"."""
    module, _, attribute = path.partition(":")
    if not (module and attribute):
        raise InputError(f"{what} {path!r} must be named as module:Name")
    try:
        kind = getattr(import_users_module(module, path, what), attribute, None)
    except ModuleNotFoundError as error:
        raise InputError(f"{what} {path!r}: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{what} {path!r}: {module} has no {what} class {attribute!r}")
    return kind
