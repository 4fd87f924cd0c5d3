"""The interface of a role (actor, learner, evaluator, replay or inference server), and what each is given to start."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from protocol.formats.run_folder import RunFolder
from protocol.transport.link import Link

# Threshold for `gc.set_threshold`: new objects between two garbage collections. At Python's default, collections take
# a sixth of the time of importing torch.
YOUNG_OBJECTS = 100_000

# The independent random streams of a run: "evaluator" is the role, and "eval" is `repertory eval`. "global" seeds
# the generators of `random` and `np.random`.
Stream = Literal["actor", "learner", "evaluator", "eval", "act", "global"]
_STREAMS = {"actor": 0, "learner": 1, "evaluator": 2, "eval": 3, "act": 4, "global": 5}


class Role(Protocol):
    """One part of a run. A Ray worker calls `step` in a loop, and a serial run steps all roles in turn."""

    def step(self, wait: float) -> bool:
        """Do a little work, or wait up to `wait` seconds for some. Returns False once the role has finished."""

    def close(self) -> None:
        """Save or send the work that is complete. After an error, `lifecycle.closing_leftovers` runs instead."""


@dataclass(frozen=True)
class RoleContext:
    """What a role knows of its run, and of its own place in it."""

    folder: RunFolder
    connect: Callable[[], Link]  # opens a link to the replay server
    origin: float  # the head's `time.monotonic()` at which the run would have begun, had it never paused
    slot: int = 0  # an actor's index, or a learner's rank
    incarnation: tuple[int, int] = (0, 0)  # how often the run has been resumed, and this role restarted since
    clock: Callable[[], float] = time.monotonic  # a serial run counts turns, to repeat exactly
    copies: int = 0  # that an actor starts with, if the run has chosen fewer than `actors.environments`

    @property
    def repeatable(self) -> bool:
        """Whether the run is serial, and so must decide nothing by the time."""
        return self.clock is not time.monotonic

    @property
    def seconds(self) -> float:
        """How long the run has been going, over all its launches. It means nothing on a host other than the head."""
        return time.monotonic() - self.origin


def seeds(seed: int, stream: Stream, *place: int) -> np.random.SeedSequence:
    """Derive an independent seed sequence from the run's seed.

    `place` tells the users of one stream apart, usually by slot and incarnation. The number of actors plays no part.
    """
    return np.random.SeedSequence(seed, spawn_key=(_STREAMS[stream], *place))
