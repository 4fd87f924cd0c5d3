"""Converts a policy's actions to an environment's.

An action space has categorical heads and continuous values. A policy gives one index if there is one head and nothing
else, and otherwise a vector: each head's index, counted from 0, and then the continuous values. For an algorithm that
does not take several heads, they are `joined`: its one index numbers all their combinations.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from actors.environments.spaces.records import MAX_WIDTH, AnySpace, leaves, name_of, nested, summary_of
from protocol.errors import InputError
from protocol.formats.spaces import Reading
from protocol.interfaces.task import Situation
from protocol.transport.packing import Array

MAX_CHOICES = 4096  # of heads that are joined into one, and of each value of an integer Box
HUGE_BOUND = 1e18  # a bound from this size on, such as the largest float or int64, stands for no bound


class Choices:
    """A part of an action with one categorical head for each of its values. `columns` are its places in the vector."""

    columns: slice

    def __init__(self, space: AnySpace, start: Any, sizes: Any) -> None:
        self.shape: tuple[int, ...] = space.shape or ()
        self.start = np.broadcast_to(start, self.shape).astype(np.int64)
        self.sizes: list[int] = np.broadcast_to(sizes, self.shape).ravel().tolist()
        self.width = len(self.sizes)
        self._dtype = space.dtype

    def convert(self, indices: Array) -> Array:
        return np.asarray(indices.reshape(-1, *self.shape).astype(np.int64) + self.start, self._dtype)


class Continuous:
    """A part of an action that is a Box of floats. A policy's values are rescaled, and then clipped to the Box.

    -1 and 1 map to the bounds in each dimension that has both. With one bound, the values are only shifted, by as much
    as brings 0 at least one unit inside it.
    """

    columns: slice

    def __init__(self, space: spaces.Box, literal_bounds: bool) -> None:
        self.shape = space.shape
        self.width = space.low.size
        self._space = space
        huge = math.inf if literal_bounds else min(HUGE_BOUND, float(np.finfo(space.low.dtype.name).max))
        has_low, has_high = np.abs(space.low.astype(float)) < huge, np.abs(space.high.astype(float)) < huge
        low, high = np.where(has_low & has_high, space.low, -1.0), np.where(has_low & has_high, space.high, 1.0)
        self._middle = high / 2 + low / 2
        self._reach = high / 2 - low / 2
        if not literal_bounds:
            self._middle = np.where(has_low & ~has_high, np.maximum(space.low + 1, 0), self._middle)
            self._middle = np.where(has_high & ~has_low, np.minimum(space.high - 1, 0), self._middle)
        self.bounded = bool((has_low & has_high).all())
        self.mapping = (self._middle, self._reach, space.low, space.high)

    def convert(self, values: Array) -> Array:
        scaled = self._middle + self._reach * values.reshape(-1, *self.shape)
        return np.asarray(scaled.clip(self._space.low, self._space.high), self._space.dtype)


class Actions:
    """The action space of the environment `name`, as the parts that it is made of."""

    def __init__(self, space: AnySpace, name: str, reading: Reading) -> None:
        self.space = space
        self.parts = {name_of("action", keys): _part_for(leaf, name, reading) for keys, leaf in leaves(space)}
        categorical = [part for part in self.parts.values() if isinstance(part, Choices)]
        boxes = [part for part in self.parts.values() if isinstance(part, Continuous)]
        if reading.needs_bounds and not all(box.bounded for box in boxes):
            raise InputError(
                f"environment {name!r} has a Box action that lacks a bound, and this algorithm's policy covers only a "
                "finite range. Give its action_space a finite low and high, without a ClipAction wrapper, or use ppo"
            )
        width = 0
        in_order: list[Choices | Continuous] = [*categorical, *boxes]
        for part in in_order:
            part.columns = slice(width, width + part.width)
            width += part.width
        if not width:
            raise InputError(f"environment {name!r} has an empty action space")
        self.sizes = tuple(size for part in categorical for size in part.sizes)  # of the environment's own heads
        self.mask_size = sum(self.sizes)
        if (outputs := self.mask_size + width - len(self.sizes)) > MAX_WIDTH:
            raise InputError(
                f"environment {name!r} has {outputs:,} actions, and the limit is {MAX_WIDTH:,}. "
                "Give a large Discrete as a MultiDiscrete"
            )
        self.continuous = bool(boxes)
        self.count = width - len(self.sizes) if boxes else self.mask_size  # these three are as in `Task`
        self.heads = self.sizes if width > 1 else ()
        self.shape: tuple[int, ...] = (self.count,) if boxes else ()
        if len(boxes) == 1:
            self.shape = boxes[0].shape or (1,)
        self.joined: Array | None = None  # [combinations, heads]: the heads' indices in each of the policy's actions
        if self.heads and not reading.heads:
            self._join_heads(name)

    def _join_heads(self, name: str) -> None:
        cure = "Use an algorithm with a head for each part, such as impala or ppo"
        if self.continuous:
            raise InputError(f"environment {name!r} has actions that mix choices with a Box. {cure}")
        self.count = math.prod(self.sizes)
        if self.count > MAX_CHOICES:
            raise InputError(
                f"the actions of environment {name!r} have {self.count:,} combinations, and this algorithm takes them "
                f"as one choice of at most {MAX_CHOICES:,}. {cure}"
            )
        self.joined = np.indices(self.sizes).reshape(len(self.sizes), -1).T.copy()
        self.heads = ()

    @property
    def joined_mask_columns(self) -> Array:
        """[combinations, heads]: the places in the environment's mask that must all allow a joined action."""
        return np.asarray(self.joined + np.cumsum((0, *self.sizes[:-1])))

    @property
    def mask_columns(self) -> dict[str, Array]:
        """The places of each categorical part in the environment's mask, by the part's name."""
        starts = np.cumsum((0, *self.sizes))
        parts = {name: part.columns for name, part in self.parts.items() if isinstance(part, Choices)}
        return {name: np.arange(starts[heads.start], starts[heads.stop]) for name, heads in parts.items()}

    def legal(self, mask: Array) -> Array:
        """The policy's mask, from the environment's, [environments, mask_size]."""
        return mask if self.joined is None else np.asarray(mask[:, self.joined_mask_columns].all(-1))

    def many(self, actions: Array) -> Any:
        """A batch of a policy's actions, as a vector environment takes them."""
        values = self._convert(actions)
        return nested(self.space, lambda *_: next(values))

    def one(self, action: Array) -> Any:
        """One action of a policy, as a single environment takes it."""
        values = (batch[0] for batch in self._convert(np.asarray(action)[None]))
        plain = (int(value) if isinstance(value, np.integer) else value for value in values)
        return nested(self.space, lambda *_: next(plain))

    def _convert(self, actions: Array) -> Iterator[Array]:
        vectors = actions.reshape(len(actions), -1) if self.joined is None else self.joined[actions]
        return (part.convert(vectors[:, part.columns]) for part in self.parts.values())

    def random(self, situation: Situation, random: np.random.Generator) -> Array:
        """A uniformly random legal action for each environment, as a policy would give it."""
        if not (self.heads or self.continuous):
            return situation.random_actions(random, self.count)
        count = len(situation.first)
        columns = []
        if self.heads:
            noise = random.random((count, self.mask_size)) + (0 if situation.legal is None else situation.legal)
            columns = [head.argmax(1)[:, None] for head in np.split(noise, np.cumsum(self.heads)[:-1], axis=1)]
        if not self.continuous:
            return np.concatenate(columns, axis=1)
        return np.concatenate([*columns, random.uniform(-1, 1, (count, self.count))], axis=1, dtype=np.float32)


def _part_for(space: AnySpace, name: str, reading: Reading) -> Choices | Continuous:
    if isinstance(space, spaces.Discrete):
        return Choices(space, space.start, space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return Choices(space, space.start, space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return Choices(space, 0, 2)
    if isinstance(space, spaces.Box):
        if space.low.dtype.kind == "f":
            return Continuous(space, reading.literal_bounds)
        sizes = space.high.astype(float) - space.low.astype(float) + 1
        if (sizes <= MAX_CHOICES).all():
            return Choices(space, space.low, sizes.astype(np.int64))
    raise InputError(
        f"environment {name!r} has {summary_of(space)} actions. Use Discrete, MultiDiscrete, MultiBinary, a Box of "
        f"floats or of up to {MAX_CHOICES:,} integers, or a Dict or Tuple of those"
    )
