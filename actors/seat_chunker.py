"""Buffers the rows of seats that act at their own times, and cuts them into unrolls of one length."""

from collections.abc import Mapping, Sequence

import numpy as np

from protocol.tables import Field
from protocol.transport.packing import Array


class SeatChunker:
    """The rows of one policy's `seats` in each of `count` environments.

    A seat's row is its observation, its action, and the sum of its rewards up to its next turn. The row stays open
    until that turn or the game's end, even if the seat has left, because it may yet be paid or come back.
    A termination needs no `last` row, as its discount is 0.
    If `fields` has them, the column `first` marks an episode's first row, and `cut_off` a final observation's.
    """

    def __init__(self, fields: Mapping[str, Field], count: int, seats: Array, length: int) -> None:
        self._seats = seats
        self._length = length
        self._place = np.zeros(seats.max() + 1, np.int64)  # a seat's index in `seats`
        self._place[seats] = np.arange(len(seats))
        # Beyond `length` rows there is the one that they bootstrap from, and a `last` row if that one is cut off.
        shape = (count, len(seats), length + 2)
        self._block = {name: np.zeros((*shape, *field.shape), field.dtype) for name, field in fields.items()}
        self._filled = np.zeros(shape[:2], np.int64)
        self._open = np.zeros(shape[:2], np.bool_)
        self._cut_off = np.zeros(shape[:2], np.bool_)  # the seat was truncated after its open row's action
        self._final: dict[str, Array] = {}  # [count, seats, ...]: the final observation of such a seat

    @property
    def full(self) -> bool:
        """Whether some seat has a whole unroll."""
        return bool(self._filled.max() > self._length)

    def act(self, copies: Array, seats: Array, row: Mapping[str, Array]) -> None:
        """Open a row for each of these seats. `row` has [seats, ...] for each column that is known by now."""
        where = copies, self._place[seats]
        flags: dict[str, Array | int] = {"last": False, "cut_off": False, "first": ~self._open[where]}
        self._append(where, {**row, "reward": 0, "discount": 1, **flags})
        self._open[where] = True
        self._cut_off[where] = False

    def credit(self, rewards: Array) -> None:
        """Add rewards, [count, all seats], to the open rows. What precedes a seat's first action is no action's due."""
        self._block["reward"][self._newest(self._open)] += rewards[:, self._seats][self._open]

    def truncate(self, copies: Array, seats: Array, final: Mapping[str, Array]) -> None:
        """Keep these seats' `final` observations, to bootstrap from unless the seats come back."""
        where = copies, self._place[seats]
        for name, column in final.items():
            if name not in self._final:
                self._final[name] = np.zeros_like(self._block[name][:, :, 0])
            self._final[name][where] = column
        self._cut_off[where] = True

    def end_games(self, copies: Sequence[int]) -> None:
        """Close these environments' open rows: with a `last` row if the seat was truncated, or else as terminal."""
        ending = np.zeros_like(self._open)
        ending[copies] = self._open[copies]
        self._block["discount"][self._newest(ending & ~self._cut_off)] = 0
        index, place = np.nonzero(ending & self._cut_off)
        final = {name: column[index, place] for name, column in self._final.items()}
        self._append(
            (index, place), {**final, "reward": 0, "discount": 0, "last": True, "cut_off": True, "first": False}
        )
        self._open[copies] = False

    def abandon_games(self, copies: Sequence[int]) -> None:
        """Turn these environments' open rows into `last` rows, since nobody knows what their actions led to."""
        ending = np.zeros_like(self._open)
        ending[copies] = self._open[copies]
        for name, value in (("reward", 0), ("discount", 0), ("last", True)):
            self._block[name][self._newest(ending)] = value
        self._open[copies] = False

    def _newest(self, marked: Array) -> tuple[Array, ...]:
        return *np.nonzero(marked), self._filled[marked] - 1

    def _append(self, where: tuple[Array, Array], row: Mapping[str, Array | int]) -> None:
        index = *where, self._filled[where]
        for name in row.keys() & self._block.keys():
            self._block[name][index] = row[name]
        self._filled[where] += 1

    def take(self) -> dict[str, Array]:
        """Cut an unroll for every seat, however few rows it has: [count, length + 1, seats, ...] for each column.

        An open row is flagged `last`, so that it only gives its observation to bootstrap from, and stays to begin the
        next unroll. The rest of a short unroll is flagged `last` too, and holds leftovers.
        """
        taken = np.minimum(self._filled - self._open, self._length)
        unrolls = {name: column[:, :, : self._length + 1].copy() for name, column in self._block.items()}
        unrolls["last"] |= np.arange(self._length + 1) >= taken[..., None]
        copies, places = np.indices(taken.shape)
        for row in range(2):  # at most two rows stay
            for column in self._block.values():
                column[:, :, row] = column[copies, places, taken + row]
        self._filled -= taken
        return {name: column.swapaxes(1, 2) for name, column in unrolls.items()}
