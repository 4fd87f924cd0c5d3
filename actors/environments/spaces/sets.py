"""The encoders of an observation's parts of varying length, which pad them with zeros up to a limit."""

import re
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from actors.environments.contract import ContractError, checked_batch, stack_observations
from actors.environments.spaces.arrays import Flat
from actors.environments.spaces.records import (
    AnySpace,
    Keys,
    is_flattenable,
    item_spaces,
    leaves,
    name_of,
    nested,
    part_at,
)
from protocol.errors import InputError
from protocol.formats.spaces import SetReading
from protocol.interfaces.task import EDGES, Part
from protocol.settings import EnvSettings
from protocol.tables import Field
from protocol.transport.packing import Array

# A run of letters, or any one other character. Scripts from Chinese on put no spaces between words.
WORD = re.compile(r"[^\W\d\u2e80-\U0010ffff]+|\S")


class FlatRows(NamedTuple):
    """Stands for a Sequence, or for a Graph's nodes or edges, as rows that are flat already: [rows, features]."""

    values: Array


class Nothing:
    """Stands for a part of varying length that has no rows."""


def blank(space: AnySpace) -> Any:
    """An observation that shows nothing."""

    def of(keys: Keys, part: AnySpace) -> Any:
        if isinstance(part, spaces.OneOf):
            return 0, blank(part.spaces[0])
        return Nothing if part.shape is None else np.zeros(part.shape, part.dtype) + getattr(part, "start", False)

    return nested(space, of)


def has_varying_length(space: AnySpace) -> bool:
    """Whether it is a Text, or a Sequence or a Graph whose items have a fixed size."""
    inner = [part for items in item_spaces(space) for _, part in leaves(items)]
    fixed = bool(inner) and all(is_flattenable(part) and not isinstance(part, spaces.Text) for part in inner)
    return fixed or isinstance(space, spaces.Text)


def is_code(space: AnySpace) -> bool:
    """Whether it is a Text that has no blank among its characters, each of which then counts as a word."""
    return isinstance(space, spaces.Text) and " " not in space.character_set


@lru_cache(maxsize=4096)
def word_numbers(text: str, characters: bool = False) -> tuple[int, ...]:
    """The numbers that networks get for a text's words, or for its `characters`. None is 0."""
    words = text if characters else WORD.findall(text)
    return tuple(zlib.crc32(word.encode(errors="surrogatepass")) % 2**24 or 1 for word in words)


class Padded:
    """Encodes the part at `keys` as its rows, and then zeros up to `limit`. Its methods are as `Flat`'s."""

    part: Part
    unit = "rows"

    def __init__(self, environment: str, keys: Keys, limit: int, is_picked: bool = False) -> None:
        self.keys = keys
        self.limit = limit
        self._subject = f"environment {environment!r}: {name_of('observation', keys)}"
        self._is_picked = is_picked

    def rows(self, value: Any) -> Array:
        """One value's entries of the frame, however many it has."""
        raise NotImplementedError

    def many(self, observations: Any) -> Array:
        return self.encode(part_at(observations, self.keys))

    def one(self, observation: Any) -> Array:
        return self.encode([part_at(observation, self.keys)])

    def encode(self, values: Any) -> Array:
        frames = np.zeros((len(values), *self.part.frame.shape), self.part.frame.dtype)
        for frame, value in zip(frames, values, strict=True):
            if value is Nothing:
                continue
            rows = self.rows(value)
            if len(rows) > self.limit:
                cure = "Start a run with a higher env.max_rows, and --init-from this one"
                cure = "That is the number of choices that its action was trained with" if self._is_picked else cure
                raise InputError(
                    f"{self._subject} has {len(rows):,} {self.unit}, past the limit of {self.limit:,}. {cure}"
                )
            with np.errstate(over="ignore"):  # infinity is refused before it is stored
                frame[: len(rows)] = rows
        return frames


class Words(Padded):
    """A text, as the numbers of its words."""

    unit = "words"

    def __init__(self, environment: str, keys: Keys, space: AnySpace, limit: int) -> None:
        super().__init__(environment, keys, limit)
        self._characters = is_code(space)
        self.part = Part(Field("int32", (limit,), compressed=True), "words")

    def rows(self, value: Any) -> Array:
        if not isinstance(value, str):
            raise InputError(f"{self._subject} must be a text, not {type(value).__name__}")
        return np.array(word_numbers(value, self._characters))


class Rows(Padded):
    """A set, whose rows start with a 1."""

    def __init__(self, environment: str, keys: Keys, reading: SetReading, limit: int, width: int) -> None:
        super().__init__(environment, keys, limit, reading.role == "picked")
        self._width = width
        frame = Field("float64" if reading.precise else "float32", (limit, 1 + width), compressed=True)
        self.part = Part(frame, "set", ordered=reading.role == "ordered")

    def rows(self, value: Any) -> Array:
        try:
            values = self._values(value)
        except (ContractError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{self._subject} does not fit its space: {error}") from None
        rows = np.ones((len(values), 1 + self._width))
        rows[:, 1:] = values
        return rows

    def _values(self, value: Any) -> Array:
        """[rows, features]."""
        raise NotImplementedError


class Table(Rows):
    """A Box of rows, in which those of zeros are padding. Each row keeps its place."""

    def _values(self, value: Any) -> Array:
        return _shaped(np.asarray(value, np.float64), (self._width,))

    def rows(self, value: Any) -> Array:
        rows = super().rows(value)
        rows[:, 0] = rows[:, 1:].any(1)
        return rows


class _Items:
    """Flattens any number of values of one space, which are `stacked` as a vector environment's, or in a tuple."""

    def __init__(self, space: AnySpace, stacked: bool) -> None:
        self._space = space
        self._stacked = stacked
        self._flat = Flat(dict(leaves(space)), "float64")
        self.width = spaces.flatdim(space)

    def __call__(self, items: Any) -> Array:
        space = self._space
        if isinstance(items, FlatRows):
            return _shaped(items.values, (self.width,))
        if isinstance(space, spaces.Box):  # the common case, at a fifth of the cost
            return _shaped(np.asarray(items, np.float64), space.shape).reshape(-1, self.width)
        count = len(part_at(items, next(leaves(space))[0]) if self._stacked else items)
        if not count:
            return np.zeros((0, self.width))
        return self._flat.many(
            checked_batch(space, items, count) if self._stacked else stack_observations(space, items)
        )


def _shaped(items: Array, shape: tuple[int, ...]) -> Array:
    if len(items) and items.shape[1:] != shape:
        raise ValueError(f"its items have the shape {items.shape[1:]}, not {shape}")
    return items.reshape(len(items), *shape)


class Items(Rows):
    """A Sequence's items, or a Graph's nodes."""

    def __init__(self, environment: str, keys: Keys, space: AnySpace, reading: SetReading, limit: int) -> None:
        self._of_graph = isinstance(space, spaces.Graph)
        self._items = _Items(item_spaces(space)[0], getattr(space, "stack", True))
        super().__init__(environment, keys, reading, limit, self._items.width)

    def _values(self, value: Any) -> Array:
        return self._items(value[0] if self._of_graph else value)


class Edges(Rows):
    """A Graph's edges, each as the numbers of its two nodes and then its own values."""

    unit = "edges"

    def __init__(self, environment: str, keys: Keys, space: spaces.Graph, reading: SetReading, limit: int) -> None:
        self._nodes, *edges = (_Items(items, stacked=True) for items in item_spaces(space))
        self._edges = edges[0] if edges else None
        super().__init__(environment, keys, reading, limit, 2 + sum(one.width for one in edges))
        self._is_picked = False
        self.part = Part(self.part.frame, "edges")

    def _values(self, value: Any) -> Array:
        nodes, edges, links = value
        if isinstance(edges, FlatRows):
            links, edges = edges.values[:, :2], FlatRows(edges.values[:, 2:])
        if links is None or not len(links):
            return np.zeros((0, self._width))
        links = _shaped(np.asarray(links, np.float64), (2,))
        count = len(self._nodes(nodes))
        if not ((links >= 0) & (links < count) & (links == links.round())).all():
            raise ValueError(f"its edge_links must be numbers of its {count:,} nodes")
        return np.concatenate([links, self._edges(edges)], 1) if self._edges else links


def set_encoders(settings: EnvSettings, keys: Keys, space: AnySpace, reading: SetReading) -> dict[str, Padded]:
    """Those of one part, by what each adds to its column's name."""
    name = settings.name
    if isinstance(space, spaces.Box):
        return {"": Table(name, keys, reading, *space.shape)}
    limit = reading.rows if reading.role == "picked" else max(reading.rows, settings.max_rows)
    if reading.role == "words":
        return {"": Words(name, keys, space, limit)}
    encoders: dict[str, Padded] = {"": Items(name, keys, space, reading, limit)}
    if isinstance(space, spaces.Graph):
        edges = reading.edges * max(reading.rows, settings.max_rows) // reading.rows
        encoders[EDGES] = Edges(name, keys, space, reading, edges)
    return encoders
