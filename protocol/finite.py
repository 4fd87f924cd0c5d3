"""Keeps NaN and infinity out of replay, where one such value would make the loss of every batch that has it NaN."""

from collections.abc import Mapping

import numpy as np

from protocol.transport.packing import Array, Column, unpack

# The float columns that environments give, and that the built-in policies derive from those. Other columns are left to
# their algorithm, which may mean something by NaN, as `info/KEY` does.
FINITE_FIELDS = frozenset(
    {
        "observation",
        "privileged",
        "action",
        "reward",
        "discount",
        "context",
        "state",
        "params",
        "policy",
        "value",
        "log_probability",
    }
)


class NotFiniteError(ValueError):
    """An environment gave NaN or infinity. It may do so only once, so this is no InputError, and its actor restarts."""


def not_finite(arrays: Mapping[str, Column]) -> dict[str, Array]:
    """The arrays of FINITE_FIELDS, named `row/FIELD` or `chunk/FIELD` as in a message, that hold NaN or infinity."""
    found = {}
    for name, column in arrays.items():
        if column.dtype.kind == "f" and name.partition("/")[2].partition("/")[0] in FINITE_FIELDS:
            values = unpack(column)
            if not np.isfinite(values).all():
                found[name] = values
    return found


def check_finite(environment: str, what: str, stored: Array, given: Array | None = None) -> None:
    """Raise NotFiniteError if what an environment gave, named by `what`, holds NaN or infinity.

    `stored` is [environments, ...], in the dtype that replay keeps. `given` has the same values before that conversion,
    which may itself overflow, and is used for the message.
    """
    if stored.dtype.kind != "f" or np.isfinite(stored).all():
        return
    place = int(np.flatnonzero(~np.isfinite(stored))[0])
    value = (stored if given is None else given).flat[place]
    where = f" at index {place % stored[0].size}" if stored.ndim > 1 else ""
    raise NotFiniteError(
        f"environment {environment!r} gave {what} of {value}{where}, which is not a finite {stored.dtype}. "
        "It was not stored. Mend the environment, or clip its values"
    )
