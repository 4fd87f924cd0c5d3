"""Walks from the outermost wrapper of an environment, single or vector, to the environment itself."""

from typing import Any

_LINKS = ("env", "_env", "_inner")  # Gymnasium's name for what a wrapper holds, and those of plain objects


def link_of(layer: Any) -> str | None:
    """The name of the attribute in which `layer` holds the environment that it wraps, if it wraps one."""
    own = getattr(layer, "__dict__", {})
    return next((name for name in _LINKS if hasattr(own.get(name), "step")), None)


def layers(env: Any) -> list[Any]:
    """`env` and all that it wraps, outermost first."""
    found = [env]
    while (link := link_of(found[-1])) and not any(getattr(found[-1], link) is layer for layer in found):
        found.append(getattr(found[-1], link))
    return found
