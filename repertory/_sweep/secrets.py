"""A sweep's files hold no secret. Each launch takes them from its command, and hands them to its runs."""

import json
import tomllib
from collections.abc import Mapping
from typing import Any

import tomli_w

from protocol.formats.run_folder import NONE_IN_TOML
from protocol.secrets import has_secrets, redacted
from repertory._launch.config import Tree, settings_by_origin

# Holds further arguments of a run's command, as JSON. Other users can read a command line, but not this.
ARGUMENTS = "REPERTORY_SECRET_ARGUMENTS"


def secrets_given(source: str | None, changes: Mapping[str, Any]) -> Tree:
    """The command's own settings that hold a secret, by dotted key."""
    _, own = settings_by_origin(source or {}, changes)
    return {key: value for key, value in own.items() if has_secrets({key: value})}


def masked_config(text: bytes) -> bytes:
    return tomli_w.dumps(redacted(tomllib.loads(text.decode()))).encode()


def as_variables(secrets: Tree) -> dict[str, str]:
    """The environment variables that give these settings to a `Child`."""
    return {ARGUMENTS: json.dumps([f"--set={key}={_inline(value)}" for key, value in secrets.items()])}


def _inline(value: Any) -> str:
    """A value as TOML, on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(name)} = {_inline(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return _inline(NONE_IN_TOML) if value is None else tomli_w.dumps({"v": value}).removeprefix("v = ").strip()
