"""A user's own game, written as a subclass of `GameState`."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from inspect import isabstract, signature
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyspiel
from open_spiel.python.algorithms import mcts

from actors.games.objects import UCT_EXPLORATION, ObjectGame, as_array
from actors.games.symmetries import declared_symmetries, tested_symmetries
from protocol.errors import InputError
from protocol.interfaces.game import UNDECLARED_MOVES, State, Symmetries
from protocol.interfaces.game_state import GameState
from protocol.transport.packing import Array

MAX_ROLLOUT = 1000


class OwnGame(ObjectGame):
    """A `GameState` subclass behind the `Game` interface. It is checked when this is built."""

    longest = UNDECLARED_MOVES

    def __init__(self, state_class: type[GameState], kwargs: Mapping[str, Any]) -> None:
        self.name = state_class.__name__
        self._state_class = state_class
        self._kwargs = kwargs
        if isabstract(state_class):
            raise InputError(f"{self.name} lacks these methods: {', '.join(sorted(state_class.__abstractmethods__))}")
        try:
            signature(state_class).bind(**kwargs)
        except TypeError as error:
            raise InputError(f"{self.name} does not take these env.kwargs: {error}") from None
        self.has_chance = state_class.chance_outcomes is not GameState.chance_outcomes
        first = self.new_state()
        self.actions = int(getattr(first, "actions", 0))
        self.players = int(first.players)
        self.max_return = float(first.max_return)
        if self.actions < 1 or self.players not in (1, 2) or not self.max_return > 0:
            raise InputError(f"{self.name} needs `actions` of at least 1, `players` of 1 or 2, `max_return` above 0")
        super().__init__(np.shape(first.observation()), pays_at_end=True)
        self.declared_symmetries = declared_symmetries(first, self.frames)

    @cached_property
    def symmetries(self) -> Symmetries | None:
        """The declared symmetries that have held in random games. A false one is refused."""
        return tested_symmetries(self, self.declared_symmetries) if self.declared_symmetries else None

    def new_state(self) -> State:
        return self._state_class(**deepcopy(self._kwargs))

    def _observe(self, state: State, mover: int) -> Array:
        observation = np.asarray(state.observation())
        if observation.shape != self._observation_shape:
            raise InputError(
                f"{self.name}: an observation has shape {observation.shape}, "
                f"but the first had {self._observation_shape}"
            )
        return observation.ravel()

    def adopt(self, states: Sequence[State]) -> Array:
        for state in states:
            if not isinstance(state, self._state_class):
                raise InputError(f"expected a {self.name}, not a {type(state).__name__}")
        return as_array(states)

    def rollout_search(self, simulations: int, seed: int) -> Callable[[State], int]:
        """OpenSpiel's Python MCTS, which accepts any state that has OpenSpiel's methods."""
        game_type = SimpleNamespace(
            reward_model=pyspiel.GameType.RewardModel.TERMINAL, dynamics=pyspiel.GameType.Dynamics.SEQUENTIAL
        )
        game = SimpleNamespace(get_type=lambda: game_type, max_utility=lambda: self.max_return)
        random = np.random.RandomState(seed)
        bot = mcts.MCTSBot(game, UCT_EXPLORATION, simulations, _Rollouts(random), random_state=random)
        return lambda state: int(bot.mcts_search(state).best_child().action)


class _Rollouts:
    """The leaf evaluator for OpenSpiel's MCTS: a uniform prior, and one random rollout.

    Random play need never end in a game that can cycle, so a rollout of `MAX_ROLLOUT` moves counts as a draw.
    """

    def __init__(self, random: np.random.RandomState) -> None:
        self._random = random

    def prior(self, state: State) -> list[tuple[int, float]]:
        if state.is_chance_node():
            return [(int(outcome), float(chance)) for outcome, chance in state.chance_outcomes()]
        legal = state.legal_actions()
        return [(int(move), 1 / len(legal)) for move in legal]

    def evaluate(self, state: State) -> Array:
        state = state.clone()
        for _ in range(MAX_ROLLOUT):
            if state.is_terminal():
                return np.array(state.returns())
            moves, chances = zip(*self.prior(state), strict=True)
            drawn = np.searchsorted(np.cumsum(chances[:-1]), self._random.random())
            state.apply_action(moves[drawn])
        return np.zeros(2)
