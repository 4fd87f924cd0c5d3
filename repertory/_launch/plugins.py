"""Imports the classes that settings name: a built-in algorithm, or the user's `module:Name`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from protocol.errors import InputError, unknown
from protocol.users_modules import import_users_module

if TYPE_CHECKING:
    from protocol.algorithm import Algorithm

T = TypeVar("T")
ALGORITHMS = {
    "dqn": "repertory.algorithms.dqn:DQN",
    "r2d2": "repertory.algorithms.r2d2:R2D2",
    "alphazero": "repertory.algorithms.alphazero:AlphaZero",
    "mpv": "repertory.algorithms.mpv:MPV",
    "muzero": "repertory.algorithms.muzero:MuZero",
    "impala": "repertory.algorithms.impala:Impala",
    "ppo": "repertory.algorithms.ppo:PPO",
    "self-play": "repertory.algorithms.self_play:SelfPlay",
    "sac": "repertory.algorithms.sac:SAC",
    "bc": "repertory.algorithms.bc:BC",
    "magic": "repertory.algorithms.magic:Magic",
}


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


def allow_users_modules(*values: object) -> None:
    """If one of these settings' values is a `module:Name`, let modules be imported from the current folder."""
    if any(":" in str(value) for value in values) and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that the user's modules hide none of ours


def find_algorithm(name: str) -> "type[Algorithm[Any]]":
    """`name` is a built-in algorithm's name, or `module:Class`."""
    from protocol.algorithm import Algorithm  # which imports torch

    path = ALGORITHMS.get(name, name)
    if ":" not in path:
        raise unknown("algorithm", name, ALGORITHMS)
    return find_class(path, Algorithm, "algorithm")  # type: ignore[type-abstract]
