"""Go, with rules compiled in numba. They are OpenSpiel's.

Suicide and retaking a ko at once are illegal. A stone that repeats an earlier board ends the game as a draw. Otherwise
it ends after two passes or `max_game_length` moves, and is scored by area with every stone alive (Tromp-Taylor).

A state is an int64 vector: the five fields below, each point's stone, and the Zobrist hash of each board so far.
Points are numbered as OpenSpiel numbers them, row by row from the bottom. The move after the last point is a pass.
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

# A state's fields: the player to move, the moves made, the passes in a row, the point that a ko forbids, and whether
# the board has been seen before.
MOVER, PLIES, PASSES, KO, REPEATED, BOARD = range(6)
NO_KO = -1
EMPTY, BLACK, WHITE = range(3)  # a stone is its player plus 1
BOTH = BLACK | WHITE
# The planes of an observation. Each of the first two comes as a pair: the mover's, then the other player's.
STONES = 0
AREA = 2  # the empty points that would count for that player if the game ended now
LIBERTIES = 4  # three planes: the stones of groups with one, two and three liberties
PLAYABLE = 7
# The last four are the same at every point.
AHEAD = 8  # the mover would win if the game ended now
PASSED = 9  # the last move was a pass, so another ends the game
SECOND_PLAYER = 10
ON_BOARD = 11  # all ones, by which a padded convolution finds the edge
PLANES = 12


class Go(OpenSpielGame):
    """Replaces OpenSpiel's batched rules and observations with compiled ones. Single states stay OpenSpiel's."""

    def __init__(self, game: Any) -> None:
        super().__init__(game)
        size = self.parameters["board_size"]
        handicap = self.parameters["handicap"]
        self.frame = Field("bool", (size, size, PLANES))
        self.symmetries = square_symmetries(size, PLANES)
        self._points = size * size
        self._komi: float = self.parameters["komi"] + (handicap if handicap > 1 else 0)
        # [points, 4]: each point's neighbours. Beyond the edge is -1.
        padded = np.pad(np.arange(self._points).reshape(size, size), 1, constant_values=-1)
        sides = [padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]]
        self._neighbours = np.stack(sides, -1).reshape(-1, 4)
        self._zobrist = np.random.default_rng(0).integers(2**63, size=(self._points, 3))
        self._start = self._without_history(self.new_state())

    def initial(self, count: int) -> Array:
        return np.tile(self._start, (count, 1))

    def play(self, states: Array, moves: Array) -> Array:
        following = states.copy()
        if not _play(following, moves.astype(np.int64)[:, None].copy(), self._neighbours, self._zobrist):
            raise ValueError("an illegal move")
        return following

    def inspect(self, states: Array) -> Positions:
        planes, margins = self._planes_and_margins(states)
        plies = states[:, PLIES]
        repeated = states[:, REPEATED] > 0
        over = repeated | (states[:, PASSES] > 1) | (plies >= max(2, self.longest))
        planes[over] = False
        legal = np.column_stack([planes[..., PLAYABLE], ~over])
        moves = np.nonzero(legal)[1].copy()
        return Positions(
            planes.reshape(-1, *self.frame.shape),
            np.where(over, OVER, states[:, MOVER]),
            np.sign(margins) * (over & ~repeated),
            legal.sum(1),
            moves,
            np.ones(len(moves), np.float32),
        )

    def margins(self, states: Array) -> Array:
        """[states]: Black's area, less White's and the komi."""
        return self._planes_and_margins(states)[1]

    def _planes_and_margins(self, states: Array) -> tuple[Array, Array]:
        planes = np.zeros((len(states), self._points, PLANES), np.bool_)
        margins = np.full(len(states), -self._komi, np.float64)
        _inspect(states, self._neighbours, planes, margins)
        return planes, margins

    def adopt(self, states: Sequence[State]) -> Array:
        """Convert OpenSpiel's states by replaying their moves, since the rules depend on the earlier boards."""
        adopted = self.initial(len(states))
        for index, state in enumerate(super().adopt(states)):
            moves = np.array([state.history()], np.int64)
            replayed = _play(adopted[index : index + 1], moves, self._neighbours, self._zobrist)
            if not replayed or (adopted[index, BOARD : BOARD + self._points] != self._stones(state)).any():
                adopted[index] = self._without_history(state)  # it began with stones that an SGF file had placed
                refused = np.setdiff1d(self.inspect(adopted[index : index + 1]).moves, state.legal_actions())
                adopted[index, KO] = refused[0] if len(refused) else NO_KO
        return adopted

    def _stones(self, state: State) -> Array:
        black, white = self._observe(state, 0).reshape(-1, self._points)[:2]
        return np.asarray(black * BLACK + white * WHITE, np.int64)

    def _without_history(self, state: State) -> Array:
        """The state with this board and mover, as if no other board had come before it."""
        row = np.zeros(BOARD + self._points + max(2, self.longest) + 1, np.int64)
        last_moves = state.history()[-2:]
        row[MOVER] = max(0, state.current_player())
        row[PLIES] = state.move_number()
        row[PASSES] = last_moves.count(self._points) if last_moves[-1:] == [self._points] else 0
        row[KO] = NO_KO
        row[BOARD : BOARD + self._points] = stones = self._stones(state)
        row[BOARD + self._points :] = np.bitwise_xor.reduce(self._zobrist[np.arange(self._points), stones])
        return row


@numba.njit(cache=True)
def _find_regions(board: Array, neighbours: Array, regions: Array) -> None:
    """Divide a board into groups of stones and regions of empty points.

    Fills `regions`, [4, points]. Row 0 gets each point's region, named by its first point. Under that name, row 1 gets
    a group's number of liberties, or the stones around an empty region as BLACK | WHITE. The others are scratch.
    """
    region, surroundings, counted_for, stack = regions[0], regions[1], regions[2], regions[3]
    for point in range(len(neighbours)):
        region[point] = counted_for[point] = -1
    for first in range(len(neighbours)):
        if region[first] >= 0:
            continue
        region[first] = stack[0] = first
        surroundings[first] = 0
        height = 1
        while height:
            height -= 1
            point = stack[height]
            for side in range(4):
                near = neighbours[point, side]
                if near < 0:
                    continue
                if board[near] == board[first]:
                    if region[near] < 0:
                        region[near] = first
                        stack[height] = near
                        height += 1
                elif board[first] == EMPTY:
                    surroundings[first] |= board[near]
                elif board[near] == EMPTY and counted_for[near] != first:
                    counted_for[near] = first
                    surroundings[first] += 1


@numba.njit(cache=True)
def _play(states: Array, moves: Array, neighbours: Array, zobrist: Array) -> bool:
    """Play a row of `moves`, [states, plies], in each state, in place. Returns whether they were all legal."""
    points = len(neighbours)
    regions = np.empty((4, points), np.int64)
    for index in range(len(states)):
        state = states[index]
        board, hashes = state[BOARD:], state[BOARD + points :]
        for ply in range(moves.shape[1]):
            move, stone = moves[index, ply], state[MOVER] + 1
            if not 0 <= move <= points or move == state[KO] or state[PLIES] + 1 >= len(hashes):
                return False
            state[MOVER] ^= 1
            state[PLIES] += 1
            state[KO] = NO_KO
            state[PASSES] = state[PASSES] + 1 if move == points else 0
            if move == points:
                hashes[state[PLIES]] = hashes[state[PLIES] - 1]
                continue
            if board[move] != EMPTY:
                return False

            board[move] = stone
            _find_regions(board, neighbours, regions)
            captured = group_size = board_hash = 0
            last_captured = NO_KO
            for point in range(points):
                if board[point] == BOTH - stone and not regions[1, regions[0, point]]:
                    board[point] = EMPTY
                    captured += 1
                    last_captured = point
                group_size += regions[0, point] == regions[0, move]
                board_hash ^= zobrist[point, board[point]]
            if not regions[1, regions[0, move]]:  # it had no liberty before its captures
                if not captured:
                    return False
                if captured == group_size == 1:
                    state[KO] = last_captured
            hashes[state[PLIES]] = board_hash
            for earlier in range(state[PLIES]):
                state[REPEATED] |= hashes[earlier] == board_hash
    return True


@numba.njit(cache=True)
def _inspect(states: Array, neighbours: Array, planes: Array, margins: Array) -> None:
    """Fill `planes`, [states, points, PLANES], and add Black's lead in area to `margins`, [states]."""
    points = len(neighbours)
    regions = np.empty((4, points), np.int64)
    for index in range(len(states)):
        state = states[index]
        board, own = state[BOARD:], state[MOVER] + 1
        _find_regions(board, neighbours, regions)
        for point in range(points):
            surroundings = regions[1, regions[0, point]]
            owner = surroundings if board[point] == EMPTY else board[point]
            if EMPTY < owner < BOTH:
                margins[index] += 1 if owner == BLACK else -1
                planes[index, point, (AREA if board[point] == EMPTY else STONES) + (owner != own)] = True
            if board[point] != EMPTY:
                if 1 <= surroundings <= 3:
                    planes[index, point, LIBERTIES + surroundings - 1] = True
            elif point != state[KO]:
                # A stone here needs an empty neighbour, or a friend with another liberty, or an enemy with no other.
                for side in range(4):
                    near = neighbours[point, side]
                    if near < 0:
                        continue
                    if board[near] == EMPTY or (board[near] == own) == (regions[1, regions[0, near]] > 1):
                        planes[index, point, PLAYABLE] = True
        for point in range(points):
            planes[index, point, AHEAD] = margins[index] > 0 if own == BLACK else margins[index] < 0
            planes[index, point, PASSED] = state[PASSES] > 0
            planes[index, point, SECOND_PLAYER] = own == WHITE
            planes[index, point, ON_BOARD] = True
