"""What an `env.id` stands for: its kind, or a class or function that was given to the Python API.

A given one may not be importable by name. It reaches a run's other processes pickled, through a pipe and through Ray,
and is never stored.
"""

import pickle
from collections.abc import Callable
from enum import Enum
from typing import Any

import cloudpickle

from protocol.errors import InputError

# It must fit in Ray's object store, which a run keeps small.
MAX_PICKLED_BYTES = 32 * 2**20

# By the name that stands for each in `env.id`. A lookup of `env.id` tries these first.
GIVEN: dict[str, Callable[..., Any]] = {}


class Kind(Enum):
    """The forms of an `env.id`. Only `kind_of` tells them apart."""

    REGISTERED = "ID"  # in Gymnasium's registry
    OPENSPIEL = "openspiel:GAME"
    PETTINGZOO = "pettingzoo:MODULE"
    ENVPOOL = "envpool:ID"
    OWN = "module:Name"

    @property
    def names_module(self) -> bool:
        """Whether such an id leads to a module, which may be the user's."""
        return self in (Kind.PETTINGZOO, Kind.OWN)


def kind_of(env_id: str) -> Kind:
    prefix, colon, _ = env_id.partition(":")
    if not colon:
        return Kind.REGISTERED
    return {"openspiel": Kind.OPENSPIEL, "pettingzoo": Kind.PETTINGZOO, "envpool": Kind.ENVPOOL}.get(prefix, Kind.OWN)


def without_prefix(env_id: str) -> str:
    """What follows the library or the module in an id."""
    return env_id.partition(":")[2]


def pack_given() -> bytes:
    """Pickle the given environments for another process. What a script or a notebook defines is pickled by value."""
    advice = "Create such things inside the class or function, or train with serial=True"
    try:
        packed: bytes = cloudpickle.dumps(GIVEN)
    except Exception as error:  # an object's own pickling methods may raise anything
        raise InputError(
            f"environment {', '.join(GIVEN)} refers to something that cannot be sent to another process ({error}). "
            f"{advice}"
        ) from None
    if len(packed) > MAX_PICKLED_BYTES:
        raise InputError(
            f"environment {', '.join(GIVEN)} refers to {len(packed) / 2**20:.0f} MiB of data, and at most "
            f"{MAX_PICKLED_BYTES // 2**20} MiB can be sent to another process. {advice}"
        )
    return packed


def unpack_given(packed: bytes) -> None:
    """Adopt the environments that the process which started this one has packed."""
    GIVEN.update(pickle.loads(packed))
