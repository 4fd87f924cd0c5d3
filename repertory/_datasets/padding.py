"""Minari stores no Sequence and no Graph. A data set holds one as replay does: as a padded Box, or a pair."""

from typing import Any

import numpy as np
from gymnasium import spaces

from actors.environments.spaces.observations import Observations
from actors.environments.spaces.records import AnySpace, Keys, name_of, nested, part_at
from actors.environments.spaces.sets import Edges, FlatRows, Items, Padded
from protocol.errors import InputError
from protocol.transport.packing import Array


class Padding:
    """Converts the observations of `space`, which `observations` reads. Values are whole episodes' columns."""

    def __init__(self, space: AnySpace, observations: Observations) -> None:
        self._space = space
        self.encoders: dict[Keys, list[Padded]] = {}  # that of the items or nodes, and any of the edges
        for encoder in observations.encoders.values():
            if isinstance(encoder, Items | Edges):
                self.encoders.setdefault(encoder.keys, []).append(encoder)

    def space(self, space: AnySpace, keys: Keys = ()) -> AnySpace:
        if keys in self.encoders:
            frames = [encoder.part.frame for encoder in self.encoders[keys]]
            boxes = [spaces.Box(-np.inf, np.inf, frame.shape, np.dtype(frame.dtype).type) for frame in frames]
            return spaces.Tuple(boxes) if len(boxes) > 1 else boxes[0]
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, self.space(part, (*keys, key))) for key, part in space.spaces.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple([self.space(part, (*keys, index)) for index, part in enumerate(space.spaces)])
        return space

    def padded(self, values: Any) -> Any:
        def of(keys: Keys, _: AnySpace) -> Any:
            frames = tuple(encoder.many(values) for encoder in self.encoders.get(keys, ()))
            if not frames:
                return part_at(values, keys)
            return frames if len(frames) > 1 else frames[0]

        return nested(self._space, of)

    def unpadded(self, stored: Any) -> Any:
        def of(keys: Keys, part: AnySpace) -> Any:
            column = part_at(stored, keys)
            if keys not in self.encoders:
                return column
            tables = column if isinstance(column, tuple) else (column,)
            if len(tables) != len(self.encoders[keys]) or any(np.ndim(table) != 3 for table in tables):
                raise InputError(f"its {name_of('observation', keys)} holds no padded rows of a {type(part).__name__}")
            nodes, *edges = ([_rows(frame) for frame in table] for table in tables)
            return [(*graph, None) for graph in zip(nodes, *edges, strict=True)] if edges else nodes

        return nested(self._space, of)


def _rows(frame: Array) -> FlatRows:
    return FlatRows(frame[frame[:, 0] > 0, 1:])
