"""The interface to a board game's rules that actors and searches use. It works on batches of positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from protocol.tables import Field
from protocol.transport.packing import Array

CHANCE, OVER = -1, -4  # `Positions.mover` at a chance node and at the end of a game, as in OpenSpiel
State = Any  # one position as an object: a `pyspiel.State`, or a user's `GameState`
UNDECLARED_MOVES = 10_000  # the limit of a game that declares no length, and so may cycle for ever
REACHED_MAX_MOVES = "reached_max_moves"  # the statistic that is 1 for a game that was cut off, and otherwise 0


@dataclass(frozen=True, slots=True)
class Positions:
    """What `Game.inspect` reports about a batch of states."""

    observation: Array  # [states, *frame], which also shows who is to move. Zero where no player is
    mover: Array  # [states], the player to move: 0, 1, CHANCE or OVER
    score: Array  # [states], player 0's return so far
    counts: Array  # [states], how many moves or chance outcomes each has
    moves: Array  # [sum of counts], each state's legal moves or chance outcomes, concatenated
    chances: Array  # [sum of counts], an outcome's probability. 1 for a move

    @property
    def side(self) -> Array:
        """[states]: the sign that turns player 0's return into the mover's. 1 where no player is to move."""
        return np.where(self.mover == 1, -1.0, 1.0)

    @property
    def owners(self) -> Array:
        """[sum of counts]: the index of the state that each entry of `moves` belongs to."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def legal(self, actions: int) -> Array:
        """[states, actions]: the mask of legal moves. None of the states may be a chance node."""
        legal = np.zeros((len(self.counts), actions), np.bool_)
        legal[self.owners, self.moves] = True
        return legal


@dataclass(frozen=True)
class Symmetries:
    """A board's rotations and reflections, as permutations for data augmentation.

    Under symmetry s, a flattened observation becomes `flat[features[s]]` and a policy `policy[actions[s]]`.
    """

    features: Array  # [symmetries, frame size]
    actions: Array  # [symmetries, actions]


class Game(Protocol):
    """The rules of a turn-based game of perfect information.

    A batch of `states` is an array whose first axis counts positions. Each implementation chooses what it holds. A
    `State` is a single position as an object, which `adopt` converts.
    """

    name: str
    players: int  # 1, or 2 in a zero-sum game
    actions: int  # the number of distinct moves
    frame: Field  # the dtype and shape of one observation
    longest: int  # the most moves that a game can have, or UNDECLARED_MOVES
    max_return: float  # an upper bound on the absolute value of a return
    pays_at_end: bool  # every reward before the end is 0
    has_chance: bool

    @property
    def symmetries(self) -> Symmetries | None:
        """Those under which the game is learned too, if it has any."""

    def initial(self, count: int) -> Array:
        """A batch of `count` starting positions."""

    def play(self, states: Array, moves: Array) -> Array:
        """The states after one move or chance outcome each, [states]. The given states are left unchanged."""

    def inspect(self, states: Array) -> Positions:
        """Each state's observation, player to move, score and legal moves."""

    def new_state(self) -> State:
        """The starting position, as an object."""

    def adopt(self, states: Sequence[State]) -> Array:
        """Convert state objects to a batch. Raises `InputError` for one that is not of this game."""

    def rollout_search(self, simulations: int, seed: int) -> Callable[[State], int]:
        """OpenSpiel's MCTS with random rollouts, as a function from a state to its move."""


def move_limit(max_moves: int, longest: int) -> int:
    """The moves after which a game is cut off: `env.max_moves`, or if that is 0, no fewer than the game can have.

    Nothing holds a game to the length that it declares, so a small `longest` is not taken as a limit.
    """
    return max_moves or max(longest, UNDECLARED_MOVES)
