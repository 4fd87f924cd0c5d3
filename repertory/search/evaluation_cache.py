"""A cache of the network's evaluations, which all the games of an actor share."""

from collections.abc import Callable, Sequence

import numpy as np

from protocol.transport.packing import Array
from repertory.search.game_model import Evaluate
from repertory.search.tree import with_room

ENTRY_OVERHEAD_BYTES = 120  # of a dict's entry, with its `bytes` and `int` objects


class EvaluationCache:
    """Wraps an `Evaluate`, so that it sees each distinct observation only once, also within a batch.

    The cache is emptied when `version`, that of the weights, changes, and when it has grown to `max_bytes`.
    """

    def __init__(self, evaluate: Evaluate, version: Callable[[], int], max_bytes: float) -> None:
        self._evaluate = evaluate
        self._version = version
        self._max_bytes = max_bytes
        self._cached_version = version()
        self._rows: dict[bytes, int] = {}  # for each observation, its row in each of `_outputs`
        self._outputs: list[Array] = []

    def __call__(self, observations: Array) -> Sequence[Array]:
        keys = _keys(observations)
        entry_bytes = ENTRY_OVERHEAD_BYTES + len(keys[0]) + sum(output[:1].nbytes for output in self._outputs)
        if self._version() != self._cached_version or len(self._rows) * entry_bytes >= self._max_bytes:
            self._cached_version = self._version()
            self._rows.clear()
        known = len(self._rows)
        rows = np.array([self._rows.setdefault(key, len(self._rows)) for key in keys])
        if len(self._rows) > known:
            distinct, firsts = np.unique(rows, return_index=True)
            self._store(self._evaluate(observations[firsts[distinct >= known]]), known)
        return [output[rows] for output in self._outputs]

    def _store(self, outputs: Sequence[Array], first_row: int) -> None:
        self._outputs = [with_room(stored, len(self._rows)) for stored in self._outputs or [new[:0] for new in outputs]]
        for stored, new in zip(self._outputs, outputs, strict=True):
            stored[first_row : len(self._rows)] = new


def _keys(observations: Array) -> list[bytes]:
    """Each observation's bytes, with booleans packed into bits."""
    flat = np.ascontiguousarray(observations).reshape(len(observations), -1)
    if flat.dtype == np.bool_:
        flat = np.packbits(flat, axis=1)
    keys: list[bytes] = flat.view(f"V{flat[0].nbytes}")[:, 0].tolist()
    return keys
