"""The numbers that environments give in `info`: some for each step, and `statistics` at an episode's end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from protocol.finite import check_finite
from protocol.transport.packing import Array


class InfoColumns:
    """Records the `keys` of each step's `info` as columns. Each key's mean over an episode joins its statistics."""

    def __init__(self, environment: str, keys: Sequence[str], count: int) -> None:
        self._environment = environment
        self._sums = {key: np.zeros(count) for key in keys}
        self._info: dict[str, Any] = {}

    def take(self, info: dict[str, Any], playing: Array) -> dict[str, Array]:
        """A step's columns, with NaN where an environment gave no such key."""
        self._info, columns = info, {}
        for key, sums in self._sums.items():
            values = self._numbers(info, key, len(playing))
            sums[:] = np.where(playing, sums + values, 0)
            columns[f"info/{key}"] = values.astype(np.float32)
        return columns

    def statistics(self, ended: Array, lengths: Array) -> list[dict[str, float]]:
        """The statistics of the episodes that have just ended in the environments with the indices `ended`."""
        given = self._info.get("statistics", {}) if len(ended) else {}
        columns = {key: sums / np.maximum(lengths, 1) for key, sums in self._sums.items()}
        if isinstance(given, dict):
            numeric = [key for key in given if f"_{key}" in given and np.shape(given[key]) == lengths.shape]
            numeric = [key for key in numeric if given[key].dtype.kind in "biuf"]
            columns |= {key: np.where(given[f"_{key}"], given[key], np.nan) for key in numeric}
        return [{key: float(row[env]) for key, row in columns.items() if np.isfinite(row[env])} for env in ended]

    def _numbers(self, info: dict[str, Any], key: str, count: int) -> Array:
        if key not in info:
            return np.full(count, np.nan)
        values, given = np.asarray(info[key], np.float64), info.get(f"_{key}", True)
        if values.shape != (count,) or not np.isfinite(values[given]).all():
            raise ValueError(f"environment {self._environment!r} gave an info[{key!r}] that is not one finite number")
        with np.errstate(over="ignore"):
            check_finite(self._environment, f"an info[{key!r}]", values[given].astype(np.float32), values[given])
        return np.where(given, values, np.nan)
