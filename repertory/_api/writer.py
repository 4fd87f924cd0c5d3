"""Cuts one environment's steps into chunks, for `Replay.writer`."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from protocol.errors import InputError, unknown
from protocol.messages import TableStatus
from protocol.tables import Chunks, Cut, Field
from protocol.transport.packing import Array
from protocol.transport.wire import dtype_name
from repertory._api.guard import Guard, in_use

DEFAULT_LENGTH = 100
_NEEDS_FINAL = "in a run's table an episode ends with its final observation: give it to end_episode"
_FLOAT32_MAX = float(np.finfo(np.float32).max)
# For each kind of dtype, the types of a single number that a column takes without a check.
_SAFE_TYPES: dict[str, list[type]] = {
    "b": [bool],
    "i": [bool, int],
    "u": [bool, int],
    "f": [bool, int, float, np.float32, np.float64],
}


class Writer:
    """Buffers one environment's steps, and sends them as chunks with the context rows that windows need.

    A step is sent once its `after` rows have come, or its episode has ended. A per-chunk field is given with each step,
    and a chunk takes the value of its first item.
    """

    def __init__(
        self,
        fields: Mapping[str, Field],
        cut: Cut,
        send: Callable[[Chunks], None],
        holding: dict["Writer", None],
        guard: Guard,
        weights_version: Callable[[], int],
    ) -> None:
        self._cut = cut
        self._send = send
        self._guard = guard
        self._per_chunk = [name for name, field in fields.items() if field.per_chunk]
        # A run's tables have this field, and the writer fills in what a run's own actors would.
        self._in_run_table = "weights_version" in self._per_chunk
        self._marks_last = self._in_run_table and "last" in fields
        self._weights_version = weights_version
        self._holding = holding  # the client's writers that hold steps, which it flushes
        self._buffer_rows = cut.rows + 1
        self._set_buffers(
            {name: np.zeros((self._buffer_rows, *field.shape), field.dtype) for name, field in fields.items()}
        )
        self.forget()

    def _set_buffers(self, columns: dict[str, Array]) -> None:
        """Take a buffer for each field, and work out once what `_write_row` checks at every step."""
        self._columns = columns
        self._layouts = {
            name: (column, column.dtype, column.shape[1:], _safe_types(column)) for name, column in columns.items()
        }

    def append(self, step: Mapping[str, Any], priority: float | None = None) -> None:
        """Copy one step, which has a value for each field. Give a priority with all of an episode's steps, or none."""
        lock = self._guard.lock  # directly, since `with guard` would cost a quarter of a step's time
        if not lock.acquire(False):
            raise in_use()
        try:
            self._append(self._with_run_fields(step, last=False) if self._in_run_table else step, priority)
        finally:
            lock.release()

    def _with_run_fields(self, step: Mapping[str, Any], last: bool) -> Mapping[str, Any]:
        """The step with `weights_version` and `last` filled in, unless it gives them."""
        defaults: dict[str, Any] = {"weights_version": self._weights_version()}
        if self._marks_last:
            defaults["last"] = last
        return {**defaults, **step}

    def _check_step(self, step: Mapping[str, Any], priority: float | None) -> None:
        if priority is not None and not 0 <= priority <= _FLOAT32_MAX:
            raise InputError(f"'priority' must be a finite float32 and not negative, but is {priority}")
        if not self._columns:
            self._set_buffers({name: self._new_column(name, value) for name, value in step.items()})
        if len(step) < len(self._columns):
            raise InputError(f"field {min(self._columns.keys() - step.keys())!r} is missing from this step")

    def _append(self, step: Mapping[str, Any], priority: float | None) -> None:
        if self._priority and (priority is None) != (self._priority[0] is None):
            raise InputError("give a priority with every step of an episode, or with none")
        self._check_step(step, priority)
        unsent = len(self._priority) - self._context
        due = self._cut.length + self._cut.after  # this many unsent rows make a full chunk
        if self._cut.whole and unsent == self._cut.length:
            raise InputError(f"the episode is longer than this writer's length of {self._cut.length:,} steps")
        if unsent >= due:  # the last send raised
            self.send_ready()
        self._write_row(step)
        self._priority.append(priority)
        self._holding[self] = None
        if len(self._priority) - self._context >= due:
            self.send_ready()

    def end_episode(self, final: Mapping[str, Any] | None = None) -> None:
        """Send the rest of the episode.

        `final` is one more row, for the final observation. It is never drawn, and fields left out of it are zero.
        """
        with self._guard:
            stop = len(self._priority)
            if final is None and stop and self._marks_last:
                raise InputError(_NEEDS_FINAL)
            if final is not None and stop:
                for column in self._columns.values():
                    column[stop] = 0
                self._write_row(self._with_run_fields(final, last=True) if self._in_run_table else final)
            self._send_items(stop, rows=stop + (final is not None))
            self.forget()

    def forget(self) -> None:
        """Drop the buffered steps without sending them."""
        self._priority: list[float | None] = []  # one for each buffered row
        self._context = 0  # rows at the front that were items of the chunk before
        self._holding.pop(self, None)

    def send_ready(self) -> None:
        """Send the steps whose `after` rows have come, and keep the rows that the next chunk needs as context."""
        rows = len(self._priority)
        stop = rows - self._cut.after
        if stop > self._context and not self._cut.whole:
            self._send_items(stop, rows)
            kept = max(0, stop - self._cut.before)
            for column in self._columns.values():
                column[: rows - kept] = column[kept:rows]
            self._priority = self._priority[kept:]
            self._context = stop - kept

    def _send_items(self, stop: int, rows: int) -> None:
        """Send the unsent rows before `stop` as items, in chunks that hold the first `rows` buffered rows."""
        while stop > self._context:  # an episode's end frees up to `after` more items than `length`
            sent = min(stop, self._context + self._cut.length)
            item = (np.arange(rows) >= self._context) & (np.arange(rows) < sent)
            priority = None if self._priority[0] is None else np.array([*self._priority, 0.0])[:rows]
            columns = {name: column[:rows] for name, column in self._columns.items()}
            per_chunk = {name: columns.pop(name)[self._context : self._context + 1] for name in self._per_chunk}
            self._send(Chunks(columns, None, item, priority, per_chunk))
            self._context = sent

    def _new_column(self, name: str, value: Any) -> Array:
        """A buffer for a table that has no fields yet, typed by its first value. A Python float gives float32."""
        array = np.asarray(value, np.float32 if type(value) is float else None)
        return np.zeros((self._buffer_rows, *array.shape), dtype_name(name, array.dtype))

    def _write_row(self, step: Mapping[str, Any]) -> None:
        """Check a step's values, and copy them into the next row of the buffers."""
        row = len(self._priority)
        layouts = self._layouts
        for name, value in step.items():
            try:
                column, dtype, shape, safe = layouts[name]
            except KeyError:
                raise unknown("field", name, layouts) from None
            kind = type(value)
            if kind is np.ndarray:
                fits = value.dtype is dtype and value.shape == shape
            else:
                fits = kind in safe and (kind is not int or 0 <= value < 128)
            column[row] = value if fits else _checked(name, value, column)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            with self._guard:
                self.send_ready()


class UnrollWriter(Writer):
    """Sends a run's unrolls as its actors do: each has all its rows, across episodes' ends, and one item.

    Its priority is the highest of its steps'. Steps that do not fill an unroll are not sent.
    """

    def forget(self) -> None:
        super().forget()
        self._priority = [None] * self._cut.before
        for column in self._columns.values():
            column[:] = 0
        self._columns["last"][:] = True  # as if an episode had ended before the first
        self._in_episode = False

    def _append(self, step: Mapping[str, Any], priority: float | None) -> None:
        self._check_step(step, priority)
        self.send_ready()  # in case the last send raised
        self._add_row(step, priority)

    def end_episode(self, final: Mapping[str, Any] | None = None) -> None:
        """Add the row of the final observation. Fields left out of it are zero, but every action is legal."""
        with self._guard:
            if not self._in_episode:
                return
            if final is None:
                raise InputError(_NEEDS_FINAL)
            self.send_ready()
            for name, column in self._columns.items():
                column[len(self._priority)] = name == "legal"
            self._add_row(self._with_run_fields(final, last=True), None)

    def _add_row(self, row: Mapping[str, Any], priority: float | None) -> None:
        self._write_row(row)
        self._in_episode = not row["last"]
        self._priority.append(priority)
        self._holding[self] = None
        self.send_ready()

    def send_ready(self) -> None:
        """Send the unroll if it is whole, and keep the rows that the next one begins with."""
        cut = self._cut
        if len(self._priority) < cut.rows:
            return
        columns = {name: column[: cut.rows] for name, column in self._columns.items()}
        per_chunk = {}
        for name in self._per_chunk:
            # The first `after` rows were played as the context of the unroll before, perhaps by older weights.
            row = cut.before + cut.after if name == "weights_version" else cut.before - cut.burn_in
            per_chunk[name] = columns.pop(name)[row : row + 1]
        given = [one for one in self._priority[cut.before : cut.before + cut.length] if one is not None]
        priority = np.full(cut.rows, max(given)) if given else None
        self._send(Chunks(columns, None, np.arange(cut.rows) == cut.before, priority, per_chunk))
        for column in self._columns.values():
            column[: cut.before + cut.after] = column[cut.length : cut.rows]
        self._priority = self._priority[cut.length :]


def cut_for(name: str, table: TableStatus, length: int | None, before: int, after: int, whole: bool) -> Cut:
    """How a writer cuts its chunks: as it was asked to, and with at least the context that a run's table needs."""
    if (length is not None and length < 1) or before < 0 or after < 0:
        raise InputError("length must be at least 1, and before and after at least 0")
    needed = table.cut or Cut(DEFAULT_LENGTH)
    if not needed.unroll:
        length = length or (needed.length if needed.whole else DEFAULT_LENGTH)
        context = max(before, needed.before), max(after, needed.after)
        return Cut(min(length, table.capacity), *context, whole or needed.whole)
    if "last" not in table.fields:
        raise InputError(f"table {name!r} holds the unrolls of several agents, and a writer takes one agent's steps")
    if length not in (None, needed.length) or before > needed.before or after > needed.after or whole:
        raise InputError(
            f"table {name!r} holds unrolls of {needed.length} steps, with {needed.before} rows before them and "
            f"{needed.after} after. Leave out length, before, after and whole"
        )
    return needed


def _safe_types(column: Array) -> set[type]:
    """The types of single numbers that skip `_checked`, which would dominate a step's time. An int must be small."""
    return {*_SAFE_TYPES[column.dtype.kind], column.dtype.type} if column.ndim == 1 else set()


def _checked(name: str, value: Any, column: Array) -> Array:
    """The value as an array, if it has the shape of the column's rows and can be stored in its dtype."""
    array = np.asarray(value)
    if array.shape != column.shape[1:]:
        raise InputError(f"field {name!r} has shape {array.shape}, but {column.shape[1:]} was expected")
    # Environments give a reward as an int, a float or a float64, from one step to the next.
    if array.dtype != column.dtype and not _same_number(array, column):
        raise InputError(f"field {name!r} has dtype {array.dtype}, but the table stores {column.dtype}")
    return array


def _same_number(value: Array, column: Array) -> bool:
    """Whether a single number keeps its value, but for rounding, in the column's dtype."""
    if value.ndim or value.dtype.kind not in "biuf":
        return False
    return column.dtype.kind == "f" or bool(np.isfinite(value) and value.astype(column.dtype) == value)
