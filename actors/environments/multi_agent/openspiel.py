"""An OpenSpiel game as a `MultiAgentEnv`, in which each player sees only its own tensor."""

from collections.abc import Mapping
from random import Random
from typing import Any

import numpy as np
import pyspiel
from gymnasium import spaces

from actors.environments.ids import without_prefix
from actors.environments.multi_agent.interface import Turn
from actors.environments.spaces.records import AnySpace
from actors.games.openspiel import draws_own_chances, load_any, reseeded
from protocol.errors import InputError
from protocol.interfaces.game import REACHED_MAX_MOVES, move_limit
from protocol.process.variables import with_variables
from protocol.settings import EnvSettings
from protocol.transport.packing import Array

Kind = pyspiel.GameType


class OpenSpielEnv:
    """Plays the chance moves itself, and cuts a game off after `env.max_moves` steps.

    A game that draws its own chances is loaded anew, with another seed, for each deal.
    """

    state: Any  # a pyspiel.State

    def __init__(self, settings: EnvSettings) -> None:
        kwargs = with_variables(settings.kwargs)
        kwargs.pop("render_mode", None)  # it always renders text
        self.game = game = load_any(without_prefix(settings.name), kwargs)
        kind = game.get_type()
        if kind.dynamics == Kind.Dynamics.MEAN_FIELD:
            raise InputError(f"OpenSpiel's {kind.short_name} is not supported: it is a mean-field game")
        if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
            raise InputError(
                f"OpenSpiel's {kind.short_name} has neither an information-state nor an observation tensor"
            )
        # With perfect information the position is enough, and the information state would be the whole history.
        sees_position = kind.information == Kind.Information.PERFECT_INFORMATION and kind.provides_observation_tensor
        self._recalls = kind.provides_information_state_tensor and not sees_position
        self._tensor_size = game.information_state_tensor_size() if self._recalls else game.observation_tensor_size()
        self._actions = game.num_distinct_actions()
        self._max_moves = move_limit(settings.max_moves, game.max_game_length())
        self._draws_chances = draws_own_chances(game)
        self._random = Random()
        self.agents = tuple(f"player_{seat}" for seat in range(game.num_players()))

    def spaces(self, seat: int) -> tuple[AnySpace, AnySpace]:
        return spaces.Box(-np.inf, np.inf, (self._tensor_size + len(self.agents),)), spaces.Discrete(self._actions)

    def observation(self, state: Any, seat: int) -> Array:
        """The seat's tensor, then the seat as a one-hot, which many games' tensors leave out."""
        tensor = state.information_state_tensor(seat) if self._recalls else state.observation_tensor(seat)
        observation = np.zeros(self._tensor_size + len(self.agents), np.float32)
        observation[: self._tensor_size] = tensor
        observation[self._tensor_size + seat] = 1
        return observation

    def views(self, state: Any) -> dict[int, tuple[Array, Array]]:
        """The observation and the action mask of each seat that acts in a state that is no chance node."""
        views = {}
        for seat in range(len(self.agents)) if state.is_simultaneous_node() else [state.current_player()]:
            if legal := state.legal_actions(seat):
                mask = np.zeros(self._actions, np.bool_)
                mask[legal] = True
                views[seat] = self.observation(state, seat), mask
        return views

    def joint_action(self, actions: Mapping[int, int]) -> list[int]:
        """A simultaneous move as OpenSpiel takes it, in which a seat without legal actions passes."""
        return [actions.get(seat, pyspiel.INVALID_ACTION) for seat in range(len(self.agents))]

    def reset(self, seed: int | None) -> Turn:
        if seed is not None:
            self._random.seed(seed)
        game = reseeded(self.game, self._random) if self._draws_chances else self.game
        self.state = game.new_initial_state()
        self._returns = [0.0] * len(self.agents)
        self._moves = 0
        return self._next_turn()

    def step(self, actions: Mapping[int, Any]) -> Turn:
        state = self.state
        if state.is_simultaneous_node():
            state.apply_actions(self.joint_action(actions))
        else:
            state.apply_action(actions[state.current_player()])
        self._moves += 1
        return self._next_turn()

    def _next_turn(self) -> Turn:
        state = self.state
        while state.is_chance_node():
            outcomes, chances = zip(*state.chance_outcomes(), strict=True)
            state.apply_action(self._random.choices(outcomes, chances)[0])
        turn = Turn()
        # Differences of returns, because `rewards()` would miss what is paid between two chance moves.
        returns = state.returns()
        if returns != self._returns:
            turn.rewards = {seat: now - self._returns[seat] for seat, now in enumerate(returns)}
            self._returns = returns
        if not state.is_terminal() and self._moves < self._max_moves:
            turn.views.update(self.views(state))
            return turn
        if not state.is_terminal():
            turn.truncated = {seat: self.observation(state, seat) for seat in range(len(self.agents))}
        turn.infos = [{"statistics": {REACHED_MAX_MOVES: float(not state.is_terminal())}}]
        return turn

    def text(self, seat: int) -> str:
        """What one seat may know of the current state, for a person."""
        kind = self.game.get_type()
        if kind.provides_information_state_string and (self._recalls or not kind.provides_observation_string):
            return str(self.state.information_state_string(seat)).rstrip()
        if kind.provides_observation_string:
            return str(self.state.observation_string(seat)).rstrip()
        return str(self.observation(self.state, seat))

    def move_names(self, seat: int) -> dict[int, str]:
        return {move: self.state.action_to_string(seat, move) for move in self.state.legal_actions(seat)}

    def whole_state(self) -> None:
        """OpenSpiel has no tensor of a whole state."""

    def state_space(self) -> None:
        """Nor a space for one."""

    def render(self) -> str:
        return str(self.state)

    def close(self) -> None:
        """There is nothing to release."""
