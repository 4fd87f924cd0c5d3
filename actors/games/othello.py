"""Othello, with rules compiled in numba.

A state is three uint64: the mover's discs, the other player's discs, and the player to move. In a set of cells, bit
8 * row + column stands for the cell that OpenSpiel numbers so. The move after the last cell is a pass.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from actors.games.openspiel import OpenSpielGame
from actors.games.symmetries import square_symmetries
from protocol.interfaces.game import OVER, Positions, State
from protocol.tables import Field
from protocol.transport.packing import Array

SIZE = 8
PASS = SIZE * SIZE
# The planes of an observation. Each of the first three comes as a pair: the mover's, then the other player's.
DISCS = 0
MOVES = 2  # the cells where that player could play now
STABLE = 4  # discs that can never be flipped, as far as `_stable` can tell
EMPTY = 6
SECOND_PLAYER = 7  # all ones if the second player is to move
PLANES = 8

NONE, ONE, ALL = np.uint64(0), np.uint64(1), np.uint64(2**64 - 1)
# Directions 0 to 3 go to higher cells by these steps, and 4 to 7 are their opposites.
STEPS = np.array([1, 7, 8, 9], np.uint64)
NOT_FIRST_COLUMN, NOT_LAST_COLUMN = np.uint64(0xFEFEFEFEFEFEFEFE), np.uint64(0x7F7F7F7F7F7F7F7F)
# For each direction, the cells that a step can reach without wrapping round the board's side.
REACHABLE = np.array(
    [NOT_FIRST_COLUMN, NOT_LAST_COLUMN, ALL, NOT_FIRST_COLUMN, NOT_LAST_COLUMN, NOT_FIRST_COLUMN, ALL, NOT_LAST_COLUMN]
)


class Othello(OpenSpielGame):
    """Replaces OpenSpiel's batched rules and observations with compiled ones. Single states stay OpenSpiel's."""

    def __init__(self, game: Any) -> None:
        super().__init__(game)
        self.frame = Field("bool", (SIZE, SIZE, PLANES))
        self.symmetries = square_symmetries(SIZE, PLANES)
        self._start = self.adopt([self.new_state()])

    def initial(self, count: int) -> Array:
        return self._start.repeat(count, axis=0)

    def play(self, states: Array, moves: Array) -> Array:
        following = np.empty_like(states)
        if not _play(states, moves.astype(np.uint64), following):
            raise ValueError("an illegal move")
        return following

    def inspect(self, states: Array) -> Positions:
        sets = np.zeros((len(states), PLANES), "<u8")
        _fill_planes(states, sets)
        planes = np.unpackbits(sets.view(np.uint8), bitorder="little").view(np.bool_).reshape(-1, PLANES, PASS)
        over = (sets[:, MOVES] | sets[:, MOVES + 1]) == 0
        legal = np.column_stack([planes[:, MOVES], (sets[:, MOVES] == 0) & ~over])
        moves = np.nonzero(legal)[1].copy()
        return Positions(
            planes.transpose(0, 2, 1).reshape(-1, *self.frame.shape).copy(),
            np.where(over, OVER, states[:, 2].astype(np.int64)),
            np.sign(self.margins(states)) * over,
            legal.sum(1),
            moves,
            np.ones(len(moves), np.float32),
        )

    def margins(self, states: Array) -> Array:
        """[states]: how many more discs player 0 has than player 1."""
        discs = np.bitwise_count(states[:, :2]).astype(np.float64)
        return np.asarray((discs[:, 0] - discs[:, 1]) * np.where(states[:, 2], -1, 1))

    def adopt(self, states: Sequence[State]) -> Array:
        adopted = np.empty((len(states), 3), np.uint64)
        for row, state in zip(adopted, super().adopt(states), strict=True):
            mover = max(0, state.current_player())
            discs = self._observe(state, mover)[PASS:]  # OpenSpiel's planes: empty, the mover's, the other player's
            row[:2] = np.packbits(discs > 0, bitorder="little").view("<u8")
            row[2] = mover
        return adopted


@numba.njit(cache=True)
def _step(cells: Any, direction: int) -> Any:
    """The cells one step from these."""
    moved = cells << STEPS[direction] if direction < 4 else cells >> STEPS[direction - 4]
    return moved & REACHABLE[direction]


@numba.njit(cache=True)
def _run(start: Any, through: Any, direction: int) -> Any:
    """The cells of `through` that unbroken runs of them cover, in this direction from the cells of `start`."""
    run = front = _step(start, direction) & through
    while front:
        front = _step(front, direction) & through
        run |= front
    return run


@numba.njit(cache=True)
def _moves(own: Any, other: Any) -> Any:
    """The empty cells at the end of a run of the other player's discs that starts beside one of our own."""
    ends = NONE
    for direction in range(8):
        ends |= _step(_run(own, other, direction), direction)
    return ends & ~(own | other)


@numba.njit(cache=True)
def _stable(own: Any, other: Any) -> Any:
    """The discs that, along each of the four lines through them, are in a full line, or beside an edge or one such."""
    filled = own | other
    stable = NONE
    while True:
        found = own
        for direction in range(4):
            opposite = direction + 4
            in_open_line = _run(~filled, filled, direction) | _run(~filled, filled, opposite)
            between_unstable = _step(~stable, direction) & _step(~stable, opposite)
            found &= ~(in_open_line & between_unstable)
        if found == stable:
            return stable
        stable = found


@numba.njit(cache=True)
def _play(states: Array, moves: Array, following: Array) -> bool:
    """Write the state after each move in `following`. Returns whether all the moves are legal."""
    for index in range(len(states)):
        own, other = states[index, 0], states[index, 1]
        placed = ONE << moves[index] if moves[index] < PASS else NONE
        legal = _moves(own, other)
        if not (placed & legal or (moves[index] == PASS and not legal)):
            return False
        flipped = NONE
        for direction in range(8):
            run = _run(placed, other, direction)
            if _step(run, direction) & own:
                flipped |= run
        following[index, 0] = other ^ flipped
        following[index, 1] = own | flipped | placed
        following[index, 2] = states[index, 2] ^ ONE
    return True


@numba.njit(cache=True)
def _fill_planes(states: Array, sets: Array) -> None:
    """Write each state's planes in `sets`, [states, PLANES], as sets of cells. A finished game's stay empty."""
    for index in range(len(states)):
        for side in range(2):
            sets[index, MOVES + side] = _moves(states[index, side], states[index, 1 - side])
        if not sets[index, MOVES] | sets[index, MOVES + 1]:
            continue
        for side in range(2):
            sets[index, DISCS + side] = states[index, side]
            sets[index, STABLE + side] = _stable(states[index, side], states[index, 1 - side])
        sets[index, EMPTY] = ~(states[index, 0] | states[index, 1])
        sets[index, SECOND_PLAYER] = ALL if states[index, 2] else NONE
