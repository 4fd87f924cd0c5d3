"""Gives a run's spaces other numbers of rows in their sets, which no weight of its networks depends on."""

from collections.abc import Mapping

from msgspec.structs import replace

from actors.environments.spaces.arrays import MASK_KEY
from actors.environments.spaces.records import Keys, name_of
from protocol.formats.spaces import SetReading, Space, Spaces


def resizable(spaces: Spaces) -> dict[str, SetReading]:
    """The sets and texts that may have any size, by name."""
    free = ("pooled", "words", "picked") if spaces.action.kind == "Discrete" else ("pooled", "words")
    return {one.name: one for one in spaces.reading.sets or () if one.role in free}


def resized(spaces: Spaces, rows: Mapping[str, int], edges: Mapping[str, int]) -> Spaces:
    """`rows` and `edges` have the new limits of some `resizable` parts. A pointer's actions and masks follow."""
    old = spaces.reading.sets or ()
    sets = tuple(replace(one, rows=rows.get(one.name, one.rows), edges=edges.get(one.name, one.edges)) for one in old)
    lengths, action = dict(rows), spaces.action
    for one in sets:
        if one.role == "picked" and one.name in rows:
            choices = lengths[name_of("observation", (MASK_KEY,))] = one.before + one.rows + one.after
            action = replace(action, high=(int(action.low[0]) + choices - 1,))

    def with_lengths(space: Space, keys: Keys) -> Space:
        if space.kind in ("Dict", "Tuple"):
            named = zip(space.keys or range(len(space.parts)), space.parts, strict=True)
            return replace(space, parts=tuple(with_lengths(part, (*keys, key)) for key, part in named))
        length = lengths.get(name_of("observation", keys))
        return replace(space, shape=(length, *space.shape[1:])) if length and space.shape else space

    observation = with_lengths(spaces.observation, ())
    return replace(spaces, observation=observation, action=action, reading=replace(spaces.reading, sets=sets))
