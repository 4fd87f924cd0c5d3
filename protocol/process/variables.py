"""Reads the environment variables that settings name as `{ __env__ = "NAME" }`, at the moment of their use."""

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from protocol.errors import InputError
from protocol.secrets import VARIABLE, is_variable, leaves, note_secrets, note_variable

READ: dict[str, str] = {}  # what this process has read, by name. Its roles on other hosts get the same


def with_variables(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy of a constructor's arguments, with the text of each variable that they name."""
    check_variables(arguments)
    note_secrets(arguments)
    return {name: _resolved(value) for name, value in arguments.items()}


def _resolved(value: Any) -> Any:
    if is_variable(value):
        name = value[VARIABLE]
        READ[name] = os.environ[name]
        note_variable(READ[name])
        return READ[name]
    if isinstance(value, dict):
        return {name: _resolved(item) for name, item in value.items()}
    return [_resolved(item) for item in value] if isinstance(value, list) else deepcopy(value)


def check_variables(settings: Mapping[str, Any]) -> None:
    """Refuse a variable that is miswritten or not set."""
    for key, value in leaves(settings):
        if not is_variable(value):
            continue
        name = value[VARIABLE]
        if not (key and len(value) == 1 and isinstance(name, str) and name):
            raise InputError(f'{key or "kwargs"}: a variable is one value, written as {{ {VARIABLE} = "NAME" }}')
        if name not in os.environ:
            raise InputError(f"{key} is to be read from the environment variable {name}, which is not set")


def without_values(resolved: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """`resolved`, with each setting that names a variable put back as it was `written`."""
    named = {name: value for name, value in written.items() if any(is_variable(one) for _, one in leaves(value))}
    return {**resolved, **named}
