"""Games whose states are objects with OpenSpiel's methods."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from protocol.game import CHANCE, OVER, Positions, State, Symmetries
from protocol.tables import Field
from protocol.transport.packing import Array

MIN_BOARD_SIDE = 3
# OpenSpiel's MCTS as its AlphaZero sets it up: one rollout a leaf, and a solver.
UCT_EXPLORATION = 2.0


class ObjectGame(ABC):
    """An observation is shown as planes, [planes, height, width], or as any other array, which is flattened.

    Either gains a plane or a feature that holds the mover, since some games leave that out.
    """

    symmetries: Symmetries | None = None

    def __init__(self, shown: Sequence[int], pays_at_end: bool) -> None:
        self.pays_at_end = pays_at_end
        self._shown = tuple(shown)
        self._board = len(shown) == 3 and min(shown[1:]) >= MIN_BOARD_SIDE
        self.frame = Field("float32", (*shown[1:], shown[0] + 1) if self._board else (int(np.prod(shown)) + 1,))

    @abstractmethod
    def new_state(self) -> State: ...

    @abstractmethod
    def _observe(self, state: State, mover: int) -> Array:
        """Flat. The caller copies it."""

    def initial(self, count: int) -> Array:
        return as_array([self.new_state() for _ in range(count)])

    def play(self, states: Array, moves: Array) -> Array:
        return as_array([state.child(move) for state, move in zip(states, moves.tolist(), strict=True)])

    def inspect(self, states: Array) -> Positions:
        count = len(states)
        shown, score = np.zeros((count, np.prod(self._shown)), np.float32), np.zeros(count)
        movers, counts = [], []
        moves: list[int] = []
        odds: dict[int, float] = {}  # by place in `moves`
        for index, state in enumerate(states):
            mover = OVER if state.is_terminal() else state.current_player()
            before = len(moves)
            if mover == CHANCE:
                for outcome, chance in state.chance_outcomes():
                    odds[len(moves)] = chance
                    moves.append(outcome)
            elif mover != OVER:
                moves += state.legal_actions()
                shown[index] = self._observe(state, mover)
            if mover == OVER or not self.pays_at_end:
                score[index] = state.returns()[0]
            movers.append(mover)
            counts.append(len(moves) - before)
        chances = np.ones(len(moves), np.float32)
        chances[list(odds)] = list(odds.values())
        to_move = np.array(movers, np.int64)
        frames = np.empty((count, *self.frame.shape), np.float32)
        frames[..., :-1] = np.moveaxis(shown.reshape(count, *self._shown), 1, -1) if self._board else shown
        frames[..., -1].T[...] = to_move == 1
        return Positions(frames, to_move, score, np.array(counts, np.int64), np.array(moves, np.int64), chances)


def as_array(states: Sequence[State]) -> Array:
    return np.fromiter(states, object, len(states))
