"""The batched `Game` interface over states that are Python objects with OpenSpiel's methods."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from protocol.interfaces.game import CHANCE, OVER, Positions, State, Symmetries
from protocol.tables import Field
from protocol.transport.packing import Array

MIN_BOARD_SIDE = 3
# The rollout opponent is set up as in OpenSpiel's AlphaZero: this constant, one rollout per leaf, and a solver.
UCT_EXPLORATION = 2.0


class ObjectGame(ABC):
    """A game whose batch of states is an array of objects.

    An observation of [planes, height, width] is a board, and its planes move to the last axis. Any other is flattened.
    One more plane or feature holds the player to move, because some games leave that out.
    """

    def __init__(self, shape: Sequence[int], pays_at_end: bool) -> None:
        self.pays_at_end = pays_at_end
        self._observation_shape = tuple(shape)
        self._is_board = len(shape) == 3 and min(shape[1:]) >= MIN_BOARD_SIDE
        if self._is_board:
            planes, height, width = shape
            self.frame = Field("float32", (height, width, planes + 1))
        else:
            self.frame = Field("float32", (int(np.prod(shape)) + 1,))

    @cached_property
    def symmetries(self) -> Symmetries | None:
        return None

    @abstractmethod
    def new_state(self) -> State: ...

    @abstractmethod
    def _observe(self, state: State, mover: int) -> Array:
        """The state's observation for `mover`, flattened. The caller copies it, so a buffer may be reused."""

    def initial(self, count: int) -> Array:
        return as_array([self.new_state() for _ in range(count)])

    def play(self, states: Array, moves: Array) -> Array:
        return as_array([state.child(move) for state, move in zip(states, moves.tolist(), strict=True)])

    def inspect(self, states: Array) -> Positions:
        count = len(states)
        observations = np.zeros((count, np.prod(self._observation_shape)), np.float32)
        score = np.zeros(count)
        movers, counts = [], []
        moves: list[int] = []
        chance_by_index: dict[int, float] = {}  # by index in `moves`
        for index, state in enumerate(states):
            mover = OVER if state.is_terminal() else state.current_player()
            before = len(moves)
            if mover == CHANCE:
                for outcome, chance in state.chance_outcomes():
                    chance_by_index[len(moves)] = chance
                    moves.append(outcome)
            elif mover != OVER:
                moves.extend(state.legal_actions())
                observations[index] = self._observe(state, mover)
            if mover == OVER or not self.pays_at_end:
                score[index] = state.returns()[0]
            movers.append(mover)
            counts.append(len(moves) - before)
        chances = np.ones(len(moves), np.float32)
        chances[list(chance_by_index)] = list(chance_by_index.values())
        to_move = np.array(movers, np.int64)
        frames = self.frames(observations, to_move)
        return Positions(frames, to_move, score, np.array(counts, np.int64), np.array(moves, np.int64), chances)

    def frames(self, observations: Array, movers: Array) -> Array:
        """[states, *frame], from the game's own flattened observations, [states, size], and the players to move."""
        count = len(observations)
        frames = np.empty((count, *self.frame.shape), np.float32)
        if self._is_board:
            frames[..., :-1] = np.moveaxis(observations.reshape(count, *self._observation_shape), 1, -1)
        else:
            frames[..., :-1] = observations
        frames[..., -1].T[...] = movers == 1  # transposed, so that [states] broadcasts over a whole plane
        return frames


def as_array(states: Sequence[State]) -> Array:
    """A one-dimensional object array of the states, even if they look like sequences to numpy."""
    return np.fromiter(states, object, len(states))
