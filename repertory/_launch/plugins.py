"""Imports the classes that settings name as `module:Name`."""

import importlib
from typing import TypeVar

from protocol.errors import InputError

T = TypeVar("T")


def find_class(path: str, base: type[T], what: str) -> type[T]:
    """Import the subclass of `base` that `path` names. `what` is its noun in errors, such as "algorithm"."""
    module, _, attribute = path.partition(":")
    if not (all(map(str.isidentifier, module.split("."))) and attribute):
        raise InputError(f"{what} {path!r} must be named as module:Name")
    try:
        kind = getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise InputError(f"{what} {path!r}: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{what} {path!r}: {module} has no {what} class {attribute!r}")
    return kind
