"""A board game's rules, as actors and searches see them: many positions at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from protocol.tables import Field
from protocol.transport.packing import Array

CHANCE, OVER = -1, -4  # in place of a mover. The numbers are OpenSpiel's
State = Any  # one position as an object: a `pyspiel.State`, or a user's `GameState`


@dataclass(frozen=True, slots=True)
class Positions:
    observation: Array  # [states, *frame], which tells the mover too. Zero where no player is to move
    mover: Array  # [states]: 0, 1, CHANCE or OVER
    score: Array  # [states], player 0's return so far
    counts: Array  # [states], how many moves or chance outcomes each has
    moves: Array  # [sum of counts], laid end to end
    chances: Array  # [sum of counts], an outcome's probability. 1 for a move

    @property
    def side(self) -> Array:
        """[states]: the sign that turns player 0's return into the mover's. 1 where no player is to move."""
        return np.where(self.mover == 1, -1.0, 1.0)

    @property
    def owners(self) -> Array:
        """[sum of counts]: the state that each move belongs to."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def legal(self, actions: int) -> Array:
        """[states, actions], for states that are not chance nodes."""
        legal = np.zeros((len(self.counts), actions), np.bool_)
        legal[self.owners, self.moves] = True
        return legal


@dataclass(frozen=True)
class Symmetries:
    """Under symmetry s, a flattened observation becomes `flat[features[s]]` and a policy `policy[actions[s]]`."""

    features: Array  # [symmetries, frame size]
    actions: Array  # [symmetries, actions]


class Game(Protocol):
    """`states` is an array whose first axis counts positions. What it holds is the game's own affair."""

    name: str
    players: int  # 1, or 2 with zero sum
    actions: int
    frame: Field
    longest: int  # moves in a game, at most
    max_return: float  # no return is further from 0
    pays_at_end: bool  # every reward before the end is 0
    has_chance: bool
    symmetries: Symmetries | None

    def initial(self, count: int) -> Array: ...

    def play(self, states: Array, moves: Array) -> Array:
        """The states that follow. Those given stay as they are."""

    def inspect(self, states: Array) -> Positions: ...

    def new_state(self) -> State: ...

    def adopt(self, states: Sequence[State]) -> Array:
        """Refuses what is not a state of this game."""

    def rollout_search(self, simulations: int, seed: int) -> Callable[[State], int]:
        """OpenSpiel's MCTS with random rollouts, as a function that gives its move."""
