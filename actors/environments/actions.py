"""Converts a policy's actions to an environment's."""

from typing import Any

import numpy as np
from gymnasium import spaces

from protocol.errors import InputError
from protocol.task import Situation
from protocol.transport.packing import Array


class Choices:
    """A Discrete action space. A policy numbers the actions from 0, whatever the space's `start`."""

    continuous = False
    shape: tuple[int, ...] = ()

    def __init__(self, space: "spaces.Discrete[Any]") -> None:
        self.count, self.start = int(space.n), int(space.start)

    def many(self, actions: Array) -> Array:
        return actions + self.start

    def one(self, action: Array) -> Any:
        return int(action) + self.start

    def random(self, situation: Situation, random: np.random.Generator) -> Array:
        return situation.random_actions(random, self.count)


class Continuous:
    """A Box action space. A policy gives a flat vector, which is rescaled and then clipped to the Box.

    -1 and 1 map to the bounds in each dimension that has both. Other dimensions are not rescaled.
    """

    continuous = True

    def __init__(self, space: spaces.Box) -> None:
        self.count, self.shape, self._space = space.low.size, space.shape or (1,), space
        bounded = space.bounded_below & space.bounded_above
        low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
        self._middle, self._reach = high / 2 + low / 2, high / 2 - low / 2
        self.mapping = (self._middle, self._reach, space.low, space.high)

    def many(self, actions: Array) -> Array:
        scaled = self._middle + self._reach * actions.reshape(-1, *self._space.shape)
        return np.asarray(scaled.clip(self._space.low, self._space.high), self._space.dtype)

    def one(self, action: Array) -> Any:
        return self.many(action)[0]

    def random(self, situation: Situation, random: np.random.Generator) -> Array:
        return random.uniform(-1, 1, (len(situation.first), self.count)).astype(np.float32)


def actions_for(space: spaces.Space[Any], name: str) -> Choices | Continuous:
    if isinstance(space, spaces.Discrete):
        return Choices(space)
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        return Continuous(space)
    raise InputError(f"environment {name!r} has {space} actions. Only Discrete ones and a Box of floats are supported")
