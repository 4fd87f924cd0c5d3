"""Masks the secrets among a run's settings, for a copy that leaves config.toml."""

import re
from typing import Any

MASK = "***"
SECRET_WORD = r"(?:token|secret|password|passwd|credentials?|api[_-]?key|access[_-]?key|private[_-]?key)"
URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_SECRET_NAME = re.compile(rf"{SECRET_WORD}$", re.IGNORECASE)


def redacted(value: Any) -> Any:
    """A copy of nested tables and lists, with MASK for whatever is named like a secret, and for a URL's login."""
    if isinstance(value, dict):
        return {name: MASK if _SECRET_NAME.search(name) else redacted(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    return URL_LOGIN.sub(f"{MASK}@", value) if isinstance(value, str) else value


def with_secrets(masked: Any, whole: Any) -> Any:
    """`masked`, with each part that differs from `whole` only by its masks taken from there."""
    if masked in (MASK, redacted(whole)):
        return whole
    if isinstance(masked, dict) and isinstance(whole, dict):
        return {name: with_secrets(item, whole[name]) if name in whole else item for name, item in masked.items()}
    return masked
