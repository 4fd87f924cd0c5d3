"""A game of the user's, written as a `GameState`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from inspect import isabstract, signature
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyspiel
from open_spiel.python.algorithms import mcts

from actors.games.objects import UCT_EXPLORATION, ObjectGame, as_array
from protocol.errors import InputError
from protocol.game import State
from protocol.game_state import GameState
from protocol.transport.packing import Array

MAX_ROLLOUT = 1000


class OwnGame(ObjectGame):
    longest = sys.maxsize

    def __init__(self, kind: type[GameState], kwargs: Mapping[str, Any]) -> None:
        self.name, self._kind, self._kwargs = kind.__name__, kind, kwargs
        if isabstract(kind):
            raise InputError(f"{self.name} lacks these methods: {', '.join(sorted(kind.__abstractmethods__))}")
        try:
            signature(kind).bind(**kwargs)
        except TypeError as error:
            raise InputError(f"{self.name} does not take these env.kwargs: {error}") from None
        self.has_chance = kind.chance_outcomes is not GameState.chance_outcomes
        first = self.new_state()
        self.actions, self.players, self.max_return = getattr(first, "actions", 0), first.players, first.max_return
        if self.actions < 1 or self.players not in (1, 2) or not self.max_return > 0:
            raise InputError(f"{self.name} needs `actions` of at least 1, `players` of 1 or 2, `max_return` above 0")
        super().__init__(np.shape(first.observation()), pays_at_end=True)

    def new_state(self) -> State:
        return self._kind(**self._kwargs)

    def _observe(self, state: State, mover: int) -> Array:
        shown = np.asarray(state.observation())
        if shown.shape != self._shown:
            raise InputError(f"{self.name}: an observation has shape {shown.shape}, but the first had {self._shown}")
        return shown.ravel()

    def adopt(self, states: Sequence[State]) -> Array:
        for state in states:
            if not isinstance(state, self._kind):
                raise InputError(f"expected a {self.name}, not a {type(state).__name__}")
        return as_array(states)

    def rollout_search(self, simulations: int, seed: int) -> Callable[[State], int]:
        """OpenSpiel's Python MCTS, which takes any state that has its methods."""
        kind = SimpleNamespace(
            reward_model=pyspiel.GameType.RewardModel.TERMINAL, dynamics=pyspiel.GameType.Dynamics.SEQUENTIAL
        )
        game = SimpleNamespace(get_type=lambda: kind, max_utility=lambda: self.max_return)
        random = np.random.RandomState(seed)
        bot = mcts.MCTSBot(game, UCT_EXPLORATION, simulations, _Rollouts(random), random_state=random)
        return lambda state: int(bot.mcts_search(state).best_child().action)


class _Rollouts:
    """A game that can cycle need never end under random play, so a long rollout counts as a draw."""

    def __init__(self, random: np.random.RandomState) -> None:
        self._random = random

    def prior(self, state: State) -> list[tuple[int, float]]:
        if state.is_chance_node():
            return list(state.chance_outcomes())
        legal = state.legal_actions()
        return [(move, 1 / len(legal)) for move in legal]

    def evaluate(self, state: State) -> Array:
        state = state.clone()
        for _ in range(MAX_ROLLOUT):
            if state.is_terminal():
                return np.array(state.returns())
            moves, chances = zip(*self.prior(state), strict=True)
            drawn = np.searchsorted(np.cumsum(chances[:-1]), self._random.random())
            state.apply_action(moves[drawn])
        return np.zeros(2)
