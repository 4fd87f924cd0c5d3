"""Detects a user's module, such as `learner.py`, that shadows one of Repertory's top-level packages."""

from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("protocol", "replay_server", "actors", "learner", "deploy")


def check() -> None:
    """Raise an ImportError that names the shadowing file, before an import fails in a more confusing way."""
    home = Path(__file__).resolve().parent.parent
    for name in PACKAGES:
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != home / name:
            raise ImportError(f"{spec.origin} hides Repertory's own package {name!r}. Rename it, or run Python with -P")
