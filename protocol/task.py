"""An environment as algorithms see it. This module imports no torch, so describing an environment needs none."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from protocol.game import Game
from protocol.tables import Chunks, Field
from protocol.transport.packing import Array

Layout = Mapping[str, tuple[int, ...]]  # the shape of each named part of a flattened observation


@dataclass(frozen=True)
class Task:
    """An environment's observation and action spaces, in the form that networks and replay tables use."""

    name: str
    frame: Field  # one observation: a vector, or an image as [height, width, channels]
    history: int  # frames stacked in one network input
    scale: float  # the factor that brings an image's values to at most 1
    actions: int  # the number of discrete actions, which count from 0, or the size of a continuous action
    masked: bool  # the environment gives a mask of legal actions
    stored_frame_bytes: int  # one frame's size in replay after compression, measured on a few frames
    game: Game | None = None  # the rules, if it is a board game
    continuous: bool = False  # an action is a vector, in which -1 and 1 stand for the Box's bounds
    action_shape: tuple[int, ...] = ()  # the shape of a continuous action before flattening
    layout: Layout = field(default_factory=dict)  # the parts that a Dict of Boxes was flattened from, in order
    outside: bool = False  # only its spaces are known: the user's own actor processes play it

    @staticmethod
    def split(frames: Array, layout: Layout) -> dict[str, Array]:
        """Split flat frames, [batch, size], into their named parts, each [batch, *shape]."""
        parts = np.split(frames, np.cumsum([math.prod(shape) for shape in layout.values()])[:-1], axis=1)
        return {name: part.reshape(-1, *shape) for (name, shape), part in zip(layout.items(), parts, strict=True)}

    def row_fields(self) -> dict[str, Field]:
        """The columns that an actor records for each environment step."""
        fields = {
            "observation": self.frame,
            "action": Field("float32", (self.actions,)) if self.continuous else Field("int32"),
            "reward": Field("float32"),
            "discount": Field("float32"),
            "last": Field("bool"),
        }
        if self.masked:
            fields["legal"] = Field("bool", (self.actions,))
        return fields


@dataclass(frozen=True, slots=True)
class Situation:
    """A policy's input for one step of a batch of environments."""

    observation: Array  # [environments, history, *frame]
    legal: Array | None  # [environments, actions], True for a legal action. None if the task has no mask
    first: Array  # [environments], True at an episode's start
    states: Array | None = None  # [environments, ...], a board game's states, for a search that uses its rules

    def random_actions(self, random: np.random.Generator, actions: int) -> Array:
        """[environments]: an action drawn uniformly from each environment's legal ones."""
        if self.legal is None:
            return random.integers(actions, size=len(self.first))
        # Noise in [0, 1) plus 1 for each legal action: the largest is a uniform draw among the legal ones.
        return np.asarray((random.random(self.legal.shape) + self.legal).argmax(axis=1))


@dataclass(frozen=True)
class Cut:
    """How an actor divides an environment's rows into chunks."""

    length: int  # the most steps in a chunk. An episode's end also ends a chunk, unless it is an unroll
    before: int = 0  # context rows repeated before a chunk that starts in mid-episode
    after: int = 0  # context rows repeated after a chunk that ends in mid-episode
    whole: bool = False  # never cut in mid-episode. `length` is then the longest that an episode can be
    unroll: bool = False  # exactly `length` rows and their context, across episodes. Only the first is an item

    @property
    def items(self) -> int:
        """The most items that one chunk can hold."""
        return 1 if self.unroll else self.length

    def steps_in(self, played: Chunks) -> int:
        """The number of new environment steps in these chunks. Context rows and `last` rows are not steps."""
        if not self.unroll:
            return played.items
        last = played.rows["last"].reshape(-1, self.before + self.length + self.after)
        return int(np.count_nonzero(~last[:, self.before : self.before + self.length]))
