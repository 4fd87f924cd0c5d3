"""The numbers that environments give in `info`: some for each step, and statistics at an episode's end.

An info is either that of `Copies`, which lists each copy's own, or a native vector environment's, which has an array
for each KEY and says in `_KEY` which copies gave it.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from protocol.finite import check_finite
from protocol.transport.packing import Array

# The limits of `protocol.messages.Episode`. The replay server refuses a message that passes one.
MAX_STATISTICS = 64
MAX_NAME_BYTES = 256
MAX_MAGNITUDE = 1e300

SUCCESS = "is_success"  # the statistic's name
SUCCESS_KEYS = (SUCCESS, "success")

_log = logging.getLogger(__name__)


def success_in(info: Callable[[str], Any]) -> Any:
    """What an info says of its episode's success, or None. `info` gives a key's value, or None."""
    return next((value for key in SUCCESS_KEYS if (value := info(key)) is not None), None)


class InfoColumns:
    """Records the `keys` of each step's `info` as columns. Each key's mean over an episode joins its statistics."""

    def __init__(self, environment: str, keys: Sequence[str], count: int) -> None:
        self._environment = environment
        self._sums = {key: np.zeros(count) for key in keys}
        self._info: dict[str, Any] = {}
        self._warned = False

    def take(self, info: dict[str, Any], playing: Array) -> dict[str, Array]:
        """A step's columns, with NaN where an environment gave no such key. `playing` is False in a `last` row."""
        self._info = info
        columns = {}
        for key, sums in self._sums.items():
            values = self._column(key, len(playing))
            sums[:] = np.where(playing, sums + values, 0)
            columns[f"info/{key}"] = values.astype(np.float32)
        return columns

    def clear(self, restarted: Array) -> None:
        """Begin the sums again where a new episode began without a step of its own."""
        for sums in self._sums.values():
            sums[restarted] = 0

    def statistics(self, ended: Array, lengths: Array) -> list[dict[str, float]]:
        """The statistics of the episodes that have just ended in the environments with the indices `ended`."""
        return [self._statistics_of(index, max(lengths[index], 1)) for index in ended]

    def _statistics_of(self, index: int, length: int) -> dict[str, float]:
        given = {key: sums[index] / length for key, sums in self._sums.items()}
        if (success := success_in(lambda key: self._given(key, index))) is not None:
            given[SUCCESS] = success
        if isinstance(own := self._given("statistics", index), Mapping):
            given.update(own)
        statistics = {}
        for name, value in given.items():
            number = as_number(value)
            if number is not None and abs(number) <= MAX_MAGNITUDE:  # which rules out NaN
                statistics[str(name).encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")] = number
        if len(statistics) <= MAX_STATISTICS:
            return statistics
        if not self._warned:
            self._warned = True
            _log.warning("Only the first %d statistics of environment %r are kept", MAX_STATISTICS, self._environment)
        return dict(list(statistics.items())[:MAX_STATISTICS])

    def _given(self, key: str, index: int) -> Any:
        """What one environment gave under `key` in the last step, or None."""
        copies = self._info.get("copies")
        if isinstance(copies, list):
            return copies[index].get(key)
        return _unbatch(self._info, key, index)

    def _column(self, key: str, count: int) -> Array:
        values = np.full(count, np.nan)
        for index in range(count):
            given = self._given(key, index)
            if given is None:
                continue
            number = as_number(given)
            if number is None or not np.isfinite(number):
                raise ValueError(
                    f"environment {self._environment!r} gave an info[{key!r}] that is not one finite number"
                )
            values[index] = number
        present = values[~np.isnan(values)]
        with np.errstate(over="ignore"):
            check_finite(self._environment, f"an info[{key!r}]", present.astype(np.float32), present)
        return values


def _unbatch(batched: Mapping[str, Any], key: str, index: int) -> Any:
    """One environment's value of `key` in a native vector environment's info, or None if it gave none."""
    if key not in batched or (f"_{key}" in batched and not batched[f"_{key}"][index]):
        return None
    values = batched[key]
    if isinstance(values, Mapping):
        return {name: _unbatch(values, name, index) for name in values if not _is_mask(name, values)}
    return values[index] if isinstance(values, list | tuple) or np.ndim(values) else None


def _is_mask(name: Any, batched: Mapping[str, Any]) -> bool:
    return str(name).startswith("_") and name[1:] in batched


def as_number(value: Any) -> float | None:
    """`value` as a float, if it is a number, a bool or an array of one of them."""
    if isinstance(value, float):
        return float(value)
    try:
        array = np.asarray(value)
    except ValueError:  # a ragged list
        return None
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None
