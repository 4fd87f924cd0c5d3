"""An environment as algorithms see it. Free of torch, so environments can be described without it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from protocol.game import Game
from protocol.tables import Chunks, Field
from protocol.transport.packing import Array

Layout = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Task:
    name: str
    frame: Field  # one observation: a vector, or an image as [height, width, channels]
    history: int  # frames in one input
    scale: float  # brings an image's values to at most 1
    actions: int  # numbered from 0, whatever the environment calls them. Or a continuous action's size
    masked: bool  # the environment says which actions are legal
    stored_frame_bytes: int  # measured on a few frames, after packing
    game: Game | None = None  # the rules, if it is a board game
    continuous: bool = False  # an action is a vector, in which -1 and 1 are the bounds
    action_shape: tuple[int, ...] = ()  # of such an action, before it was flattened
    layout: Layout = field(default_factory=dict)  # the parts that a Dict of Boxes was flattened from, in order
    outside: bool = False  # only outside actors can play it

    @staticmethod
    def split(frames: Array, layout: Layout) -> dict[str, Array]:
        """Flat frames, [batch, size], as their parts."""
        parts = np.split(frames, np.cumsum([math.prod(shape) for shape in layout.values()])[:-1], axis=1)
        return {name: part.reshape(-1, *shape) for (name, shape), part in zip(layout.items(), parts, strict=True)}

    def row_fields(self) -> dict[str, Field]:
        """The columns that an actor records of its environment."""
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
    """What a policy acts on."""

    observation: Array  # [environments, history, *frame]
    legal: Array | None  # [environments, actions]
    first: Array  # [environments], True at an episode's start
    states: Array | None = None  # [environments, ...] of a board game, for a search with its rules

    def random_actions(self, random: np.random.Generator, actions: int) -> Array:
        """Uniform over the legal ones."""
        if self.legal is None:
            return random.integers(actions, size=len(self.first))
        return np.asarray((random.random(self.legal.shape) + self.legal).argmax(axis=1))


@dataclass(frozen=True)
class Cut:
    """How an actor divides an environment's rows into chunks."""

    length: int  # steps, at most. An episode's end also ends a chunk, unless it is an unroll
    before: int = 0  # context rows repeated on each side of a cut in mid-episode
    after: int = 0
    whole: bool = False  # never cut in mid-episode. `length` is then the longest that an episode can be
    unroll: bool = False  # `length` rows and their context, across episodes. Only the first is an item

    @property
    def items(self) -> int:
        """In one chunk, at most."""
        return 1 if self.unroll else self.length

    def steps_in(self, played: Chunks) -> int:
        if not self.unroll:
            return played.items
        last = played.rows["last"].reshape(-1, self.before + self.length + self.after)
        return int(np.count_nonzero(~last[:, self.before : self.before + self.length]))
