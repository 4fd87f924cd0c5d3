"""Finds, in random play, which parts of an observation are sets or texts, and whether the action picks their rows.

Pooling forgets the rows' places. So wherever those may matter, and no mask shows a pointer, a set is `ordered`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from msgspec.structs import replace

from actors.environments.spaces.actions import Actions
from actors.environments.spaces.arrays import MASK_KEY, image_at
from actors.environments.spaces.observations import is_under, privileged_keys
from actors.environments.spaces.precision import LARGE
from actors.environments.spaces.records import (
    AnySpace,
    Keys,
    is_flattenable,
    item_spaces,
    key_of,
    leaves,
    name_of,
    part_at,
)
from actors.environments.spaces.sets import Nothing, has_varying_length, is_code, set_encoders
from protocol.errors import InputError, unknown
from protocol.formats.spaces import Reading, SetReading, SetRole
from protocol.interfaces.task import EDGES
from protocol.settings import MAX_SET_ROWS, EnvSettings
from protocol.transport.packing import Array

COPIES = 8  # of each batch, that are looked at
LEAST_ROWS, LEAST_WORDS = 32, 16  # of a limit
ROOM = 4  # a limit allows so many times the most rows that the trial saw, and half as many times the words
WORD_LENGTH, MOST_DECLARED_WORDS = 4, 128  # for a limit that a Text's own length suggests
LEAST_UNPADDED = 6  # rows. Fewer that are always there may match a head's size by chance, as four moves do four ghosts
EDGES_PER_NODE = 4  # the least that a limit allows


@dataclass
class _Seen:
    """One candidate's values in the trial."""

    space: AnySpace
    rows: list[Array] = field(default_factory=list)  # each as its encoder gives them, without padding at the end
    legal: list[Array | None] = field(default_factory=list)
    edges: int = 0  # the most

    @property
    def most(self) -> int:
        return max(map(len, self.rows), default=0)

    @property
    def present(self) -> list[Array]:
        return [rows[:, 0] > 0 for rows in self.rows]


def check_keys(settings: EnvSettings, observation_spaces: Iterable[AnySpace]) -> None:
    """Refuse a key in `env.sets` or `env.privileged` that none of these spaces has."""
    found = [keys for space in observation_spaces for keys, _ in leaves(space)]
    names = list(dict.fromkeys(map(key_of, found)))
    for key in settings.sets:
        if key not in names:
            raise unknown("key in env.sets", key, names)
    if settings.privileged == "auto":
        return
    for key in settings.privileged:
        if key == MASK_KEY:
            raise InputError(f"env.privileged cannot hold {MASK_KEY!r}, as the policy keeps to it")
        if not any(is_under(keys, [key]) for keys in found):
            raise unknown("key in env.privileged", key, names)


class SetTrial:
    """Is shown observations, and then gives `Reading.sets`. It is false if the space can have none."""

    def __init__(self, settings: EnvSettings, space: AnySpace, actions: Actions, reading: Reading) -> None:
        self._settings = settings
        self._actions = actions
        self._reading = reading
        self._privileged = privileged_keys(settings, space)
        self._seen = {keys: _Seen(part) for keys, part in leaves(space) if self._is_candidate(keys, part)}
        self._encoders = {
            keys: set_encoders(settings, keys, seen.space, self._unjudged(keys)) for keys, seen in self._seen.items()
        }

    def __bool__(self) -> bool:
        return bool(self._seen)

    def _is_candidate(self, keys: Keys, space: AnySpace) -> bool:
        is_table = isinstance(space, spaces.Box) and len(space.shape) == 2
        has_items = has_varying_length(space) and not isinstance(space, spaces.Text)
        given = self._settings.sets.get(key_of(keys))
        if given is None and is_table:
            return self._reading.finds_tables and not image_at(keys, space, self._settings.channels, "float32")
        if given is None:
            return has_items or _may_be_text(space)
        needs = {"flat": (isinstance(space, spaces.Box), "a Box"), "words": (_may_be_text(space), "a text")}
        suits, needed = needs.get(given, (is_table or has_items, "a Sequence, a Graph or a Box with two axes"))
        if not suits:
            raise InputError(f"env.sets: {key_of(keys)} cannot be {given!r}, which takes {needed}")
        return given != "flat"

    def _unjudged(self, keys: Keys) -> SetReading:
        role: SetRole = "words" if _may_be_text(self._seen[keys].space) else "pooled"
        return SetReading(name_of("observation", keys), role, rows=1)

    def see(self, observations: Any, legal: Array | None) -> None:
        """Take a batch of observations, with the environment's own masks if it gave them."""
        for keys, seen in self._seen.items():
            encoders = self._encoders[keys]
            for index, value in enumerate(part_at(observations, keys)[:COPIES]):
                if value is Nothing or (_is_users_own(seen.space) and not isinstance(value, str)):
                    continue
                seen.rows.append(encoders[""].rows(value))
                seen.legal.append(None if legal is None else legal[index].copy())
                seen.edges = max(seen.edges, len(encoders[EDGES].rows(value)) if EDGES in encoders else 0)

    def readings(self) -> tuple[SetReading, ...]:
        given = self._settings.sets
        if list(given.values()).count("picked") > 1:
            raise InputError(
                "env.sets: only one key can be 'picked'. Join the sets, with a feature that tells them apart"
            )
        found: dict[Keys, SetReading | None] = {}
        for keys in sorted(self._seen, key=lambda keys: given.get(key_of(keys)) != "picked"):
            may_point = not any(one and one.role == "picked" for one in found.values())
            may_point &= not is_under(keys, self._privileged) and self._actions.joined is None
            found[keys] = self._words(keys) if _may_be_text(self._seen[keys].space) else self._rows(keys, may_point)
        return tuple(one for keys in self._seen if (one := found[keys]))

    def _words(self, keys: Keys) -> SetReading | None:
        """A space of the user's own counts once it has given several texts."""
        seen = self._seen[keys]
        limit = self._settings.max_rows or _limit(ROOM // 2 * seen.most, LEAST_WORDS)
        if isinstance(seen.space, spaces.Text):
            longest = max(seen.space.max_length, 1)
            likely = longest if is_code(seen.space) else longest // WORD_LENGTH
            limit = min(longest, self._settings.max_rows or max(limit, min(likely, MOST_DECLARED_WORDS)))
        elif key_of(keys) not in self._settings.sets and len({rows.tobytes() for rows in seen.rows}) < 2:
            return None
        return replace(self._unjudged(keys), rows=limit)

    def _rows(self, keys: Keys, may_point: bool) -> SetReading | None:
        seen, given = self._seen[keys], self._settings.sets.get(key_of(keys))
        is_table = isinstance(seen.space, spaces.Box)
        peak = max((np.abs(rows).max(initial=0) for rows in seen.rows), default=0)
        precise = self._reading.float64_parts is None and bool(peak >= LARGE)
        reading = replace(self._unjudged(keys), precise=precise)
        spans = list(self._spans(seen)) if may_point and given in (None, "picked") else []
        shown = [span for span in spans if _mask_follows(seen, *span)]
        if given == "picked" and not spans:
            raise InputError(
                f"env.sets: {key_of(keys)} cannot be 'picked'. That takes a policy that sees it, and an action head of "
                "its own with a choice for each row, which it lacks where an algorithm joins several heads"
            )
        if shown or given == "picked":
            before, rows = (shown or spans)[0]
            reading = replace(
                reading, role="picked", rows=rows, before=before, after=self._actions.mask_size - before - rows
            )
        elif is_table and not (given or _has_presence_column(seen)):
            return None
        else:
            role: SetRole = (
                "ordered" if given == "ordered" or (not given and self._places_may_matter(seen)) else "pooled"
            )
            rows = seen.most if is_table else self._settings.max_rows or _limit(ROOM * seen.most, LEAST_ROWS)
            reading = replace(reading, role=role, rows=rows)
        if isinstance(seen.space, spaces.Graph):
            density = max(EDGES_PER_NODE, 2 * -(-seen.edges // max(seen.most, 1)))
            reading = replace(reading, edges=max(density * reading.rows, ROOM * seen.edges))
        return reading

    def _spans(self, seen: _Seen) -> Iterator[tuple[int, int]]:
        """Where in a mask the rows might start, and their number. A head may have one more choice, such as to wait."""
        start = 0
        for size in self._actions.sizes:
            for offset, rows in ((0, size), (0, size - 1), (1, size - 1)):
                if rows > 1 and (rows == seen.most if isinstance(seen.space, spaces.Box) else rows >= seen.most):
                    yield start + offset, rows
            start += size

    def _places_may_matter(self, seen: _Seen) -> bool:
        """As where an action may name a row, where the items are symbols, or where a table's rows never have gaps."""
        actions = self._actions
        sizes = [*actions.sizes, *(size for part in actions.parts.values() for size in part.shape)]
        if not isinstance(seen.space, spaces.Box):
            is_symbol = isinstance(getattr(seen.space, "feature_space", None), spaces.Discrete)
            return is_symbol or any(size >= max(seen.most, 3) for size in sizes)
        has_gaps = any(np.count_nonzero(np.diff(present)) > 1 for present in seen.present)
        return not has_gaps or any(size - seen.most in (0, 1) for size in sizes)


def _is_users_own(space: AnySpace) -> bool:
    return not (is_flattenable(space) or item_spaces(space))


def _may_be_text(space: AnySpace) -> bool:
    return isinstance(space, spaces.Text) or _is_users_own(space)


def _limit(rows: int, least: int) -> int:
    return min(MAX_SET_ROWS, max(least, -(-rows // 8) * 8))


def _mask_follows(seen: _Seen, start: int, rows: int) -> bool:
    """Whether these entries of the masks vary, and allow only rows that exist."""
    pairs = [
        (one, legal[start : start + rows])
        for one, legal in zip(seen.present, seen.legal, strict=True)
        if legal is not None and one.any()
    ]
    if len({legal.tobytes() for _, legal in pairs}) < 2:
        return False
    is_always_full = all(np.count_nonzero(one) == rows for one, _ in pairs)
    if is_always_full and (isinstance(seen.space, spaces.Box) or rows < LEAST_UNPADDED):
        return False
    return not any((legal & ~np.pad(one, (0, rows - len(one)))).any() for one, legal in pairs)


def _has_presence_column(seen: _Seen) -> bool:
    """Whether a table's padding varies, and a column is 1 in just its other rows. A grid of flags is no set."""
    if len({present.tobytes() for present in seen.present}) < 2:
        return False
    rows = np.concatenate(seen.rows)
    return bool((rows[:, 1:] == rows[:, :1]).all(0).any() and not np.isin(rows, (-1, 0, 1)).all())
