"""Turns the arguments of `Replay`'s methods, which may be lists, ranges or NumPy numbers, into what the wire takes."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from protocol.errors import InputError
from protocol.messages import Sample, Sequences
from protocol.tables import Cut, Window
from protocol.transport.packing import Array


def sample_request(
    table: str,
    count: int,
    timeout: float | None,
    windows: Mapping[str, Window] | None,
    fields: Sequence[str] | None,
    sequences: Sequences | None = None,
) -> Sample:
    return Sample(
        table,
        int(count),
        timeout=None if timeout is None else float(timeout),
        fields=None if fields is None else list(fields),
        windows={name: _plain(window) for name, window in (windows or {}).items()},
        sequences=sequences,
    )


def update_columns(
    ids: ArrayLike, priority: ArrayLike | None, data: Mapping[str, ArrayLike] | None
) -> tuple[Array, Array | None, dict[str, Array]]:
    """The ids, priorities and field values of an update as arrays, each [count, ...]."""
    ids = np.atleast_1d(ids)
    return ids, per_item(priority, len(ids)), {name: np.asarray(column) for name, column in (data or {}).items()}


def per_item(priority: ArrayLike | None, count: int) -> Array | None:
    """Priorities as [count]. A single number is repeated."""
    if priority is None:
        return None
    values = np.asarray(priority)
    return np.full(count, values) if values.ndim == 0 else values


def _plain(window: Window) -> Window:
    """The window with its offsets, which may be a range or an array, as a tuple of ints."""
    offsets = None if window.offsets is None else tuple(map(int, window.offsets))
    return msgspec.structs.replace(window, offsets=offsets)


def items_among(rows: Mapping[str, Array], table: str, cut: Cut | None) -> Array | None:
    """Which rows of a chunk are items, or None for all. A run's table of steps takes only an episode's end."""
    if cut is None or cut.unroll or "last" not in rows or rows["last"].ndim != 1 or not len(rows["last"]):
        return None  # the server checks these
    last = rows["last"].astype(np.bool_)
    terminated = "discount" in rows and not rows["discount"][-1:].any()
    if (cut.after or cut.whole) and not (last[-1] or terminated):
        raise InputError(
            f"the learner reads ahead of each step of table {table!r}, so a chunk must end where its episode does. "
            "Use `writer`, which cuts anywhere"
        )
    return ~last
