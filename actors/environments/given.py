"""Environments that were given to the Python API as a class or a function, and so may not be importable by name."""

from collections.abc import Callable
from typing import Any

# By the name that stands for each in `env.id`. A lookup of `env.id` tries these first.
GIVEN: dict[str, Callable[..., Any]] = {}
