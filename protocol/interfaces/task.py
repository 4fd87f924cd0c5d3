"""An environment as algorithms see it. This module imports no torch, so describing an environment needs none."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from protocol.formats.spaces import Spaces
from protocol.interfaces.game import Game
from protocol.tables import Cut as Cut
from protocol.tables import Field, Window
from protocol.transport.packing import Array

EDGES = "/edges"  # follows the name of a graph's nodes in that of its edges
Layout = Mapping[str, tuple[int, ...]]  # the shape of each named part of a flattened observation


class OneHots:
    """Where a flattened observation has one-hots, and how replay stores each of them as one index.

    `sizes` has an entry for each stored value: the length of its one-hot, or 1 for a value that is stored as it is.
    `dtype` is the flat vector's.
    """

    def __init__(self, sizes: Sequence[int], dtype: Literal["float32", "float64"] = "float32") -> None:
        self._dtype = dtype
        lengths = np.array(sizes)
        self.starts = lengths.cumsum() - lengths  # of each stored value, in the flat vector
        self.is_index = lengths > 1
        self.stored = Field("int32" if self.is_index.all() else dtype, (len(lengths),))
        # For each place in the flat vector: its stored value, and the index that it stands for (-1 outside a one-hot).
        self._column = np.arange(len(lengths)).repeat(lengths)
        self.category = np.where(self.is_index[self._column], np.arange(lengths.sum()) - self.starts[self._column], -1)

    def compact(self, flat: Array) -> Array:
        """Replace each one-hot along the last axis by its index."""
        weighted = flat * np.abs(self.category).astype(np.float32)
        return np.asarray(np.add.reduceat(weighted, self.starts, axis=-1), self.stored.dtype)

    def expand(self, stored: Array) -> Array:
        """The inverse of `compact`."""
        values = stored[..., self._column]
        return np.ascontiguousarray(np.where(self.category >= 0, values == self.category, values), self._dtype)


def compacted(frames: dict[str, Array], indexed: OneHots | None) -> dict[str, Array]:
    """Frames under the names of `Task.frames`, as the columns of `Task.observation_fields`."""
    return frames | {"observation": indexed.compact(frames["observation"])} if indexed else frames


@dataclass(frozen=True)
class Part:
    """One array of an observation. By its `kind`, its frame is:

    - vector: [values]
    - image: [height, width, channels]
    - set: [rows, 1 + features]. A row starts with 1, and padding is all zeros.
    - edges: as a set, whose first two features are numbers of rows in the set NAME. Its own name is NAME/edges.
    - words: [words], each a number, and then zeros
    """

    frame: Field
    kind: Literal["vector", "image", "set", "edges", "words"]
    scale: float = 1.0  # the factor that brings an image's values to at most 1
    ordered: bool = False  # a set's rows mean something by their places
    privileged: bool = False  # only a critic may see it


@dataclass(frozen=True)
class Pointer:
    """Says that actions pick the rows of the set `part`. So many entries of a mask come `before` and `after` theirs."""

    part: str
    before: int = 0
    after: int = 0


@dataclass(frozen=True)
class Task:
    """An environment's observation and action spaces, in the form that networks and replay tables use."""

    name: str
    frame: Field  # one observation: a vector, or an image as [height, width, channels]
    history: int  # frames stacked in one network input
    scale: float  # the factor that brings an image's values to at most 1
    actions: int  # the size of a continuous action, or without one the number of discrete actions, over all heads
    masked: bool  # the environment gives a mask of legal actions
    stored_frame_bytes: int  # one frame's size in replay after compression, measured on a few frames
    game: Game | None = None  # the rules, if it is a board game
    has_states: bool = False  # it is played on objects with the methods of OpenSpiel's states, which show as text
    continuous: bool = False  # an action is a vector, in which -1 and 1 stand for the Box's bounds
    action_shape: tuple[int, ...] = ()  # the shape of a continuous action before flattening
    layout: Layout = field(default_factory=dict)  # the parts that a Dict of Boxes was flattened from, in order
    outside: bool = False  # only its spaces are known: the user's own actor processes play it
    parts: Mapping[str, Part] = field(default_factory=dict)  # beside `frame`, by column, such as `observation/NAME`
    blank: bool = False  # the observation has only `parts`, and `frame` is a single 0
    pointer: Pointer | None = None
    indexed: OneHots | None = field(default=None, compare=False)  # `one_hots`, if replay stores them as indices
    heads: tuple[int, ...] = ()  # the size of each categorical head, if there are several and they are not joined
    one_hots: OneHots | None = field(default=None, compare=False)  # those in `frame`, if any
    spaces: Spaces | None = None  # of a Gymnasium environment
    notices: tuple[str, ...] = ()  # lines about the environment, for the log
    agents: tuple[str, ...] = ()  # those that the policy plays, in an environment that has several
    # With goals: the order of `frame`'s values in which the achieved and the desired goal have changed places.
    swapped_goals: tuple[int, ...] = ()

    @property
    def has_goals(self) -> bool:
        """Whether its steps can be relabelled with goals that were achieved later."""
        return bool(self.spaces and self.spaces.goals)

    @property
    def all_parts(self) -> dict[str, Part]:
        """`frame` as the part `observation`, and then `parts`."""
        return {
            "observation": Part(self.frame, "image" if len(self.frame.shape) == 3 else "vector", self.scale),
            **self.parts,
        }

    @property
    def frames(self) -> dict[str, Field]:
        """One observation's arrays as a network takes them, under the names of `all_parts`."""
        return {"observation": self.frame} | {name: part.frame for name, part in self.parts.items()}

    @property
    def has_privileged(self) -> bool:
        return any(part.privileged for part in self.parts.values())

    @property
    def for_policy(self) -> "Task":
        """The task without its privileged parts."""
        return replace(self, parts={name: part for name, part in self.parts.items() if not part.privileged})

    @property
    def for_critic(self) -> "Task":
        """The task of a network that sees every part, and chooses no action."""
        parts = {name: replace(part, privileged=False) for name, part in self.parts.items()}
        return replace(self, parts=parts, pointer=None)

    @property
    def observation_fields(self) -> dict[str, Field]:
        """The columns in which replay stores one observation."""
        if self.indexed:
            return self.frames | {"observation": self.indexed.stored}
        return self.frames

    def observation_windows(self, offsets: Sequence[int] | None = None) -> dict[str, Window]:
        """The windows that read the observations at these offsets from an item, each with its history."""
        window = Window(None if offsets is None else tuple(offsets), self.history, mask=False)
        return dict.fromkeys(self.frames, window)

    @property
    def value_unit(self) -> float:
        """The return that a search's value of 1 stands for: a board game's largest, and otherwise 1."""
        return self.game.max_return if self.game else 1.0

    @property
    def choices(self) -> tuple[int, ...]:
        """The size of each categorical head. A mask of legal actions is their masks, concatenated."""
        if self.heads or self.continuous:
            return self.heads
        return (self.actions,)

    @property
    def action_field(self) -> Field:
        """One action as a policy gives it. With several heads: each categorical one's index, then continuous values."""
        if self.continuous:
            return Field("float32", (len(self.heads) + self.actions,))
        return Field("int32", (len(self.heads),) if self.heads else ())

    def stored_situation(self, data: Mapping[str, Array]) -> "Situation":
        """A policy's input for items that were read with `observation_windows()`, each as an episode's start."""
        observation = self.indexed.expand(data["observation"]) if self.indexed else data["observation"]
        parts = {name: data[name] for name in self.parts}
        return Situation(observation, data.get("legal"), np.ones(len(observation), np.bool_), parts=parts)

    @staticmethod
    def split(frames: Array, layout: Layout) -> dict[str, Array]:
        """Split flat frames, [batch, size], into their named parts, each [batch, *shape]."""
        parts = np.split(frames, np.cumsum([math.prod(shape) for shape in layout.values()])[:-1], axis=1)
        return {name: part.reshape(-1, *shape) for (name, shape), part in zip(layout.items(), parts, strict=True)}

    def row_fields(self) -> dict[str, Field]:
        """The columns that an actor records for each environment step."""
        fields = {
            **self.observation_fields,
            "action": self.action_field,
            "reward": Field("float32"),
            "discount": Field("float32"),
            "last": Field("bool"),
        }
        if self.masked:
            fields["legal"] = Field("bool", (sum(self.choices),))
        return fields


@dataclass(frozen=True, slots=True)
class Situation:
    """A policy's input for one step of a batch of environments."""

    observation: Array  # [environments, history, *frame]
    legal: Array | None  # [environments, actions], True for a legal action. None if the task has no mask
    first: Array  # [environments], True at an episode's start
    states: Array | None = None  # [environments, ...], a board game's states, for a search that uses its rules
    parts: Mapping[str, Array] = field(default_factory=dict)  # [environments, history, *frame], as in `Task.parts`

    @property
    def frames(self) -> dict[str, Array]:
        """The observation's arrays, under the names of `Task.frames`."""
        return {"observation": self.observation, **self.parts}

    @property
    def newest(self) -> dict[str, Array]:
        """`frames` without their history: [environments, *frame]."""
        return {name: stack[:, -1] for name, stack in self.frames.items()}

    def of(self, environments: Array) -> "Situation":
        """The rows with these indices."""
        legal, states = (None if whole is None else whole[environments] for whole in (self.legal, self.states))
        parts = {name: part[environments] for name, part in self.parts.items()}
        return Situation(self.observation[environments], legal, self.first[environments], states, parts)

    def random_actions(self, random: np.random.Generator, actions: int) -> Array:
        """[environments]: an action drawn uniformly from each environment's legal ones."""
        if self.legal is None:
            return random.integers(actions, size=len(self.first))
        # Noise in [0, 1) plus 1 for each legal action: the largest is a uniform draw among the legal ones.
        return np.asarray((random.random(self.legal.shape) + self.legal).argmax(axis=1))
