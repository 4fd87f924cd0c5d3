"""`repertory.GameState`: the class that a user extends to add a board game."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from numpy.typing import ArrayLike, NDArray

from protocol.interfaces.game import CHANCE


class GameState(ABC):
    """One position of a game. The methods have the names and meanings of OpenSpiel's.

    The constructor takes `env.kwargs`, and builds the starting position.
    """

    CHANCE: ClassVar[int] = CHANCE

    actions: int  # the number of distinct moves, which count from 0
    players: int = 2  # or 1
    max_return: float = 1.0  # an upper bound on the absolute value of a return

    @abstractmethod
    def current_player(self) -> int:
        """The player to move: 0, 1 or `CHANCE`. It is not called once the game is over."""

    @abstractmethod
    def legal_actions(self) -> Sequence[int]: ...

    @abstractmethod
    def apply_action(self, action: int) -> None:
        """Play a move, or a chance outcome, in place."""

    @abstractmethod
    def is_terminal(self) -> bool: ...

    @abstractmethod
    def returns(self) -> Sequence[float]:
        """Each player's result, once the game is over. With two players, the results must sum to 0."""

    @abstractmethod
    def observation(self) -> ArrayLike:
        """The whole position: [planes, height, width] for a board, or any array of numbers."""

    def chance_outcomes(self) -> Sequence[tuple[int, float]]:
        """Each outcome and its probability, where `current_player` is `CHANCE`."""
        return []

    def symmetry_maps(self) -> Sequence[tuple[Callable[[NDArray[Any]], ArrayLike], ArrayLike]]:
        """The game's rotations and reflections, under which it is learned too. The identity is implied.

        Each is a pair: a function that rearranges an observation, given as an array, and each move's image.
        """
        return []

    def action_to_string(self, action: int) -> str:
        """A move's name, as `repertory play` shows it."""
        return str(action)

    def clone(self) -> Self:
        """An independent copy. A search spends most of its time here, so it pays to override this with a faster one."""
        return copy.deepcopy(self)

    def child(self, action: int) -> Self:
        """The position after `action`. This one is left unchanged."""
        state = self.clone()
        state.apply_action(action)
        return state

    def is_chance_node(self) -> bool:
        return not self.is_terminal() and self.current_player() == CHANCE
