"""Imports what a setting names as `module:Name`."""

import importlib
from pathlib import PurePath
from types import ModuleType
from typing import TypeVar

from protocol.errors import InputError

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


def import_users_module(module: str, path: str, what: str) -> ModuleType:
    """Import `module`, which is from the setting's value `path`. `what` is its noun in errors, such as "wrapper"."""
    if module and not module.startswith("."):
        try:
            return importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # the user's module is there, and its own import failed
    if "/" in module or module.endswith(".py"):
        raise file_in_place_of_module(path, what)
    raise InputError(f"{what} {path!r}: there is no module {module!r}, installed or in the current folder")


def file_in_place_of_module(path: str, what: str) -> InputError:
    """The error for a `path` such as maze.py or envs/maze.py:Maze, with the form that would work."""
    file, _, name = path.partition(":")
    module = PurePath(file.removesuffix(".py"))
    advice = f"Write {module.name}:{name or 'NAME'}"
    if not name:
        advice += ", with the NAME of its class or function"
    if module.parent.parts:
        advice += f", and add {module.parent} to PYTHONPATH"
    return InputError(f"{what} {path!r} names a file, where a module is needed. {advice}")
