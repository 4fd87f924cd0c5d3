"""Validation of what a client wants written or read. A message is checked whole, before any of it takes effect."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from protocol.errors import InputError, unknown
from protocol.messages import Sample
from protocol.tables import ITEM_OVERHEAD, MAX_AXES, Cut, Dtype, Field, TableSpec, Window
from protocol.transport.packing import Array, Column, Packed, encoding_for, pack, split_lz4, unpack
from protocol.transport.wire import MAX_ARRAYS, check_size, dtype_name

MAX_ROWS = 2**22


@dataclass(frozen=True)
class ValidChunks:
    """The chunks of one message, checked, with each column in its stored form."""

    fields: dict[str, Field]
    lengths: Array  # [chunks]
    item: Array  # [rows], False for a row that is never drawn
    priority: Array  # [rows]
    columns: dict[str, Column]
    items: Array  # [chunks], the number of items in each
    nbytes: Array  # [chunks], the memory that each takes

    def arrays(self) -> dict[str, Column]:
        """The arrays for the journal, from which `validate_chunks` makes the same chunks again."""
        columns = {_array_name(name, self.fields[name]): column for name, column in self.columns.items()}
        return {"lengths": self.lengths, "item": self.item, "priority": self.priority, **columns}


def validate_chunks(
    arrays: Mapping[str, Column], fields: dict[str, Field], default_priority: float, trusted: bool = False
) -> ValidChunks:
    """Check the arrays of an ADD_EXPERIENCE message against a table's `fields`, and fill in the optional ones.

    If `fields` is empty, they are inferred from the arrays. The lz4 blocks of a `trusted` message, which comes from the
    journal, are not decompressed to test them.
    """
    given = {name: column for name, column in arrays.items() if name not in ("lengths", "item", "priority")}
    fields = fields or _infer_fields(given)
    _check_names(given, fields)
    rows = next((column.shape[0] for name, column in given.items() if name.startswith("row/") and column.shape), 0)
    if not rows:
        raise InputError("a chunk needs at least one row: each field's first axis counts them")
    if rows > MAX_ROWS:
        raise InputError(f"the message has {rows:,} rows, past the size limit of {MAX_ROWS:,}")
    lengths = validate_vector(arrays, "lengths", "iu").astype(np.int64) if "lengths" in arrays else np.array([rows])
    if not len(lengths) or lengths.min() < 1 or lengths.max() > rows or lengths.sum() != rows:
        raise InputError(f"'lengths' must be positive and add up to the {rows} rows")
    item = validate_vector(arrays, "item", "b", rows) != 0 if "item" in arrays else np.ones(rows, np.bool_)
    priority = (
        validate_priorities(arrays, rows) if "priority" in arrays else np.full(rows, default_priority, np.float32)
    )
    starts = np.cumsum(lengths) - lengths
    items = np.add.reduceat(item, starts, dtype=np.int64)
    if not items.all():
        raise InputError("every chunk needs at least one row that is an item")

    columns = {}
    nbytes = items * ITEM_OVERHEAD
    for name, field in fields.items():
        column = given[_array_name(name, field)]
        check_column(name, column, field, len(lengths) if field.per_chunk else rows)
        try:
            column = columns[name] = (
                unpack(column) if field.per_chunk else _stored_form(column, field.compressed, trusted)
            )
        except InputError as error:
            raise InputError(f"field {name!r}: {error}") from None
        if isinstance(column, Packed) and column.encoding == "lz4":
            nbytes += np.add.reduceat(split_lz4(column)[0], starts)
        else:
            size = len(column.data) // rows if isinstance(column, Packed) else field.nbytes
            nbytes += size * (1 if field.per_chunk else lengths)
    return ValidChunks(fields, lengths, item, priority, columns, items, nbytes)


def check_fits(incoming: ValidChunks, spec: TableSpec) -> None:
    """Refuse a chunk that alone is above one of the table's limits."""
    if incoming.items.max() > spec.capacity:
        raise InputError(f"a chunk of {incoming.items.max():,} items is above the capacity of {spec.capacity:,}")
    if 0 < spec.max_bytes < incoming.nbytes.max():
        raise InputError(f"a chunk of {incoming.nbytes.max():,} bytes is above max_bytes of {spec.max_bytes:,}")


def check_unrolls(incoming: ValidChunks, cut: Cut | None) -> None:
    """If the table's readers take every item for the start of a whole unroll, refuse chunks that are anything else."""
    if not (cut and cut.unroll):
        return
    whole = (incoming.lengths == cut.rows).all() and (incoming.items == 1).all()
    if not (whole and incoming.item[cut.before :: cut.rows].all()):
        raise InputError(
            f"the table holds unrolls: each chunk must have {cut.rows} rows, of which only row {cut.before} is an "
            "item. The Python client's `writer` cuts them so"
        )


def validate_windows(fields: Mapping[str, Field], request: Sample, count: int) -> dict[str, Window]:
    """Check a read of `count` rows against the fields and the limits of a reply. Returns each field's window."""
    windows = dict.fromkeys(fields if request.fields is None else request.fields, Window()) | request.windows
    size = 0
    arrays = 3 if request.sequences else 2  # ids, probability, and the sequences' lengths
    for name, window in windows.items():
        if name not in fields:
            raise unknown("field", name, fields)
        if fields[name].per_chunk and (window.offsets or window.history):
            raise InputError(f"field {name!r} has one value for each chunk, so it has no window")
        if 1 + bool(window.offsets) + bool(window.history) + len(fields[name].shape) > MAX_AXES:
            raise InputError(f"with its window, field {name!r} would pass the limit of {MAX_AXES} axes")
        arrays += 2 if window.offsets and window.mask else 1
        # Each row that is read takes an index of 8 bytes, however small its value.
        size += len(window.offsets or (0,)) * (window.history or 1) * max(fields[name].nbytes, 8)
    check_size(count * size, "the batch")
    if arrays > MAX_ARRAYS:
        raise InputError(f"the batch would have {arrays:,} arrays, past the limit of {MAX_ARRAYS:,}. Read fewer fields")
    return windows


def validate_rewrite(fields: Mapping[str, Field], name: str, column: Column, count: int) -> Array:
    """Check the new values, [count, ...], that UPDATE_EXPERIENCE gives a field, and return them unpacked."""
    if name not in fields:
        raise unknown("field", name, fields)
    field = fields[name]
    if field.per_chunk or name == "last" or encoding_for(np.dtype(field.dtype), field.shape, field.compressed) != "raw":
        raise InputError(f"field {name!r} cannot be rewritten: it is packed, per chunk, or marks episodes")
    check_column(name, column, field, count)
    return unpack(column)


def check_column(name: str, column: Column, field: Field, count: int) -> None:
    if column.dtype != field.dtype:
        raise InputError(f"field {name!r} has dtype {column.dtype}, but the table stores {field.dtype}")
    if column.shape != (count, *field.shape):
        raise InputError(f"field {name!r} has shape {column.shape}, but {(count, *field.shape)} was expected")


def validate_vector(arrays: Mapping[str, Column], name: str, kinds: str, length: int | None = None) -> Array:
    """The array `name`, which must have one axis, and a dtype of one of numpy's `kinds`, such as "iu" for integers."""
    if name not in arrays:
        raise InputError(f"the array {name!r} is missing")
    values = unpack(arrays[name])
    if values.dtype.kind not in kinds:
        raise InputError(f"{name!r} cannot have dtype {values.dtype}")
    if values.ndim != 1 or length not in (None, len(values)):
        expected = "one axis" if length is None else f"({length},)"
        raise InputError(f"{name!r} has shape {values.shape}, but {expected} was expected")
    return values


def validate_priorities(arrays: Mapping[str, Column], length: int) -> Array:
    """The array `priority` as float32, [length]. Each value must be finite and not negative."""
    values = validate_vector(arrays, "priority", "fiu", length)
    valid = (values >= 0) & (values <= np.finfo(np.float32).max)
    if not valid.all():
        raise InputError(f"'priority' must be a finite float32 and not negative, but holds {values[~valid][0]}")
    return values.astype(np.float32)


def _array_name(name: str, field: Field) -> str:
    return f"chunk/{name}" if field.per_chunk else f"row/{name}"


def _infer_fields(given: Mapping[str, Column]) -> dict[str, Field]:
    fields = {}
    for array, column in given.items():
        group, _, name = array.partition("/")
        if group not in ("row", "chunk") or not name:
            raise InputError(f"unknown array {array!r}: a field is sent as 'row/NAME' or 'chunk/NAME'")
        fields[name] = Field(cast(Dtype, dtype_name(name, column.dtype)), column.shape[1:], group == "chunk")
    return fields


def _check_names(given: Mapping[str, Column], fields: Mapping[str, Field]) -> None:
    expected = {_array_name(name, field) for name, field in fields.items()}
    mismatched = [array.partition("/")[2] or array for array in sorted(given.keys() ^ expected)]
    for name in mismatched:
        if name not in fields:
            raise unknown("field", name, fields)
    if mismatched:
        name = mismatched[0]
        unit = "chunk" if fields[name].per_chunk else "row"
        raise InputError(f"field {name!r} is missing or misplaced: the table takes one value for each {unit}")


def _stored_form(column: Column, compressed: bool, trusted: bool) -> Column:
    """A column, [rows, ...], in the encoding that the table stores, with one lz4 block for each row if any."""
    if not isinstance(column, Packed):
        return pack(column, compressed)
    if column.lead != 1 or column.encoding != encoding_for(column.dtype, column.shape[1:], compressed):
        return pack(unpack(column), compressed)
    if column.encoding == "lz4" and not trusted:
        rows = unpack(column)  # a corrupt block, once stored, would fail every sampler that draws it
        if not np.array_equal(split_lz4(column)[1], np.arange(len(rows))):
            return pack(rows, compressed)
    return column
