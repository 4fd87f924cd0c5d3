"""What the supervisor gives a role, and what it asks of one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from protocol.formats.run_folder import RunFolder
from protocol.transport.link import Link

# Between two garbage collections. At Python's default, they take a sixth of the time that importing torch does.
YOUNG_OBJECTS = 100_000

Stream = Literal["actor", "learner", "evaluator", "eval", "act"]
_STREAMS = {"actor": 0, "learner": 1, "evaluator": 2, "eval": 3, "act": 4}


class Role(Protocol):
    def step(self, wait: float) -> bool:
        """Do a little work, or wait up to `wait` seconds for some. False once there is none left."""

    def close(self) -> None:
        """Save or send what is finished. Not called after an error."""


@dataclass(frozen=True)
class RoleContext:
    folder: RunFolder
    connect: Callable[[], Link]
    origin: float  # `time.time()` at which the run would have begun, had it never paused
    slot: int = 0
    incarnation: tuple[int, int] = (0, 0)  # the run's launch, and how often this slot has started in it
    clock: Callable[[], float] = time.monotonic  # a serial run counts turns, to repeat exactly

    @property
    def seconds(self) -> float:
        return time.time() - self.origin


def seeds(seed: int, stream: Stream, *place: int) -> np.random.SeedSequence:
    """Randomness of its own for each role, slot and life. It never depends on the number of actors."""
    return np.random.SeedSequence(seed, spawn_key=(_STREAMS[stream], *place))
