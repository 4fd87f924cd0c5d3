"""Connect Four and tic-tac-toe, with rules compiled in numba.

A state is an int16 vector: each cell's stone (0 none, else its player plus 1), the moves made, the winner's stone.
Cells and moves are numbered as OpenSpiel numbers them: row by row, in Connect Four from the bottom.

An observation also marks the lines that are nearly made, which a small network would take long to learn to count.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from actors.games.openspiel import OpenSpielGame
from protocol.interfaces.game import OVER, Positions, State, Symmetries
from protocol.tables import Field
from protocol.transport.packing import Array

MOVES, WINNER = -2, -1  # indices in a state, after the cells
# The planes of an observation. Each of the first three comes as a pair: the mover's, then the other player's.
STONES = 0
ONE_SHORT = 2  # empty cells of a line that lacks one stone, and holds none of the opponent's
TWO_SHORT = 4  # the same, for a line that lacks two stones
PLAYABLE = 6  # cells where a stone can be placed now
SECOND_PLAYER = 7  # all ones if the second player is to move
PLANES = 8
BOTH = 0b11  # the bits of both STONES planes
# A lookup table that unpacks a cell's planes, from one bit each in a byte to one byte each in an int64.
SPREAD = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little").view(np.int64)


class InARow(OpenSpielGame):
    """Replaces OpenSpiel's batched rules and observations with compiled ones. Single states stay OpenSpiel's."""

    def __init__(self, game: Any) -> None:
        super().__init__(game)
        _, self._rows, self._columns = game.observation_tensor_shape()
        self._length = game.get_parameters().get("x_in_row", 3)
        self._gravity = self.name == "connect_four"
        self.frame = Field("bool", (self._rows, self._columns, PLANES))
        cells = np.arange(self._rows * self._columns).reshape(self._rows, self._columns)
        self._lines = _lines(cells, self._length)
        turned = [np.rot90(cells, turns) for turns in range(1 if self._gravity else 4)]
        images = np.array(turned + [np.fliplr(image) for image in turned])
        features = (images[..., None] * PLANES + np.arange(PLANES)).reshape(len(images), -1)
        self.symmetries = Symmetries(features, images[:, 0] if self._gravity else images.reshape(len(images), -1))

    def initial(self, count: int) -> Array:
        return np.zeros((count, self._rows * self._columns + 2), np.int16)

    def play(self, states: Array, moves: Array) -> Array:
        return _play(states, moves.astype(np.int64), self._rows, self._columns, self._length, self._gravity)

    def inspect(self, states: Array) -> Positions:
        planes, mover, score, counts, moves = _inspect(states, self.actions, self._lines)
        return Positions(
            planes.view(np.bool_).reshape(-1, *self.frame.shape), mover, score, counts, moves, np.ones(len(moves), "f4")
        )

    def adopt(self, states: Sequence[State]) -> Array:
        """Convert OpenSpiel's states by reading their printed boards, since one set up by hand has no move history."""
        adopted = self.initial(len(states))
        for row, state in zip(adopted, super().adopt(states), strict=True):
            lines = str(state).split()
            row[:MOVES] = [".xo".index(cell) for line in lines[:: -1 if self._gravity else 1] for cell in line]
            row[MOVES], row[WINNER] = np.count_nonzero(row[:MOVES]), {0: 0, 1: 1, -1: 2}[state.returns()[0]]
        return adopted


def _lines(cells: Array, length: int) -> Array:
    """[lines, length]: the cell numbers of every horizontal, vertical and diagonal line that would win."""
    rays = [*cells, *cells.T]
    rays += [board.diagonal(shift) for board in (cells, cells[::-1]) for shift in range(-len(cells), cells.shape[1])]
    runs = [ray[start : start + length] for ray in rays for start in range(len(ray) - length + 1)]
    return np.array(runs, np.uint64).reshape(-1, length)


@numba.njit(cache=True)
def _play(states: Array, moves: Array, rows: int, columns: int, length: int, gravity: bool) -> Array:
    """Place a stone in a copy of each state, and record the winner if it completes a line."""
    following = states.copy()
    for index in range(len(states)):
        state, cell = following[index], moves[index]
        while gravity and cell + columns < rows * columns and state[cell]:
            cell += columns
        if not 0 <= cell < rows * columns or state[cell]:
            raise ValueError("an illegal move")
        state[cell] = stone = 1 + state[MOVES] % 2
        state[MOVES] += 1
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1)):
            run = 1
            for sign in (1, -1):
                row, column = cell // columns + sign * down, cell % columns + sign * right
                while 0 <= row < rows and 0 <= column < columns and state[row * columns + column] == stone:
                    run += 1
                    row, column = row + sign * down, column + sign * right
            if run >= length:
                state[WINNER] = stone
    return following


@numba.njit(cache=True)
def _near_lines(stones: Array, lines: Array) -> Array:
    """Mark the cells of lines that one player has nearly completed.

    stones: [cells, states], holding the two STONES bits. Returns the ONE_SHORT and TWO_SHORT bits in the same shape.
    States are the innermost axis so that the loops vectorise.
    """
    marks = np.zeros_like(stones)
    count = stones.shape[1]
    length = lines.shape[1]
    filled, mark = np.empty(count, np.uint8), np.empty(count, np.uint8)
    for line in lines:
        filled[:], mark[:] = 0, 0
        for cell in line:
            for index in range(count):
                filled[index] += stones[cell, index] != 0
                mark[index] |= stones[cell, index]
        for index in range(count):
            owner = mark[index] * (mark[index] != BOTH)
            mark[index] = (filled[index] == length - 1) * owner << ONE_SHORT
            mark[index] |= (filled[index] == length - 2) * owner << TWO_SHORT
        for cell in line:
            for index in range(count):
                marks[cell, index] |= mark[index]
    return marks


@numba.njit(cache=True)
def _inspect(states: Array, actions: int, lines: Array) -> tuple[Array, Array, Array, Array, Array]:
    """The fields of `Positions`, in order, without `chances`. The planes are [states, cells], one int64 per cell."""
    count, cells = len(states), states.shape[1] - 2
    stones = np.empty((cells, count), np.uint8)
    for index in range(count):
        player = states[index, MOVES] & 1
        for cell in range(cells):
            # Swap the colours when the second player is to move, so that bit 0 is always the mover's stone.
            stones[cell, index] = states[index, cell] ^ (BOTH * player * (states[index, cell] != 0))
    bits = _near_lines(stones, lines)
    for cell in range(cells):
        # A cell is playable if the one below is filled. In tic-tac-toe `actions == cells`, so every empty one is.
        below = stones[cell - actions] if cell >= actions else np.ones(count, np.uint8)
        for index in range(count):
            empty = bits[cell, index] | (below[index] != 0) << PLAYABLE
            bits[cell, index] = stones[cell, index] | empty * (stones[cell, index] == 0)

    planes = np.zeros((count, cells), np.int64)
    mover = np.full(count, OVER)
    score = np.zeros(count)
    counts = np.zeros(count, np.int64)
    moves = np.empty(count * actions, np.int64)
    total = 0
    for index in range(count):
        state = states[index]
        if state[WINNER] or state[MOVES] == cells:
            score[index] = (0.0, 1.0, -1.0)[state[WINNER]]
            continue
        mover[index] = player = state[MOVES] & 1
        for cell in range(cells):
            planes[index, cell] = SPREAD[np.uint8(bits[cell, index] | player << SECOND_PLAYER)]
        for move in range(actions):
            if not state[cells - actions + move]:  # with gravity, the column's top cell
                moves[total] = move
                total += 1
                counts[index] += 1
    return planes, mover, score, counts, moves[:total]
