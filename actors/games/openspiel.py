"""Loads OpenSpiel's games, and refuses those in which a search of the true state would cheat.

A game's parameters hold both its rules and the seed of any chances that it draws itself.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from random import Random
from typing import Any

import pyspiel
from open_spiel.python.observation import make_observation

from actors.games.objects import UCT_EXPLORATION, ObjectGame, as_array
from protocol.errors import InputError, unknown
from protocol.interfaces.game import State
from protocol.transport.packing import Array

Kind = pyspiel.GameType
SEARCH_MEGABYTES = 1000
OWN_PLANES = "openspiel_planes"  # in `env.kwargs`: networks read OpenSpiel's planes, and not those of compiled rules
SEED_BITS = 30  # a seed is a 32-bit int in OpenSpiel, to which some games add


def load(text: str, kwargs: Mapping[str, Any]) -> Any:
    """Load a game that can be played as a board game, and refuse any other."""
    game = load_any(text, kwargs)
    if reason := why_unsupported(game):
        kind = game.get_type()
        has_tensor = kind.provides_observation_tensor or kind.provides_information_state_tensor
        advice = ". Use the preset `ppo-self-play`" if has_tensor and kind.dynamics != Kind.Dynamics.MEAN_FIELD else ""
        raise InputError(f"OpenSpiel's {kind.short_name} is not supported by this algorithm: {reason}{advice}")
    return game


def load_any(text: str, kwargs: Mapping[str, Any]) -> Any:
    """Load a `pyspiel.Game`. `text` is a name, or a name with parameters, such as `pig(winscore=20)`."""
    name = text.partition("(")[0].strip()
    # OpenSpiel prints its errors as well as raising them, so the likely ones are caught first.
    kinds = {kind.short_name: kind for kind in pyspiel.registered_games()}
    if name not in kinds:
        raise unknown("OpenSpiel game", name, kinds)
    compact = re.sub(r"\s*([(),=])\s*", r"\1", text.strip())  # spaces inside a value count, as in `blind=1 1`
    try:
        parameters = {**pyspiel.game_parameters_from_string(compact), **kwargs, "name": name}
        parameters.pop(OWN_PLANES, None)
        for parameter in parameters.keys() - {"name"} - kinds[name].parameter_specification.keys():
            raise unknown(f"parameter of {name}", parameter, kinds[name].parameter_specification)
        game = pyspiel.load_game(parameters.pop("name"), parameters)
    except (pyspiel.SpielError, TypeError) as error:
        raise InputError(f"OpenSpiel cannot load {text!r}: {str(error).splitlines()[0]}") from None
    return game


def why_unsupported(game: Any) -> str | None:
    kind, players = game.get_type(), game.num_players()
    if kind.dynamics == Kind.Dynamics.SIMULTANEOUS:
        return "it has simultaneous moves, and a search of the true state would cheat"
    if kind.dynamics != Kind.Dynamics.SEQUENTIAL:
        return "its players do not take turns"
    if kind.information != Kind.Information.PERFECT_INFORMATION:
        return "it has hidden information, and a search of the true state would cheat"
    if kind.chance_mode == Kind.ChanceMode.SAMPLED_STOCHASTIC:
        return "its states hold their future random draws, and a search of them would cheat"
    if players > 2:
        return f"it has {players} players, and only one or two are supported"
    if players == 2 and kind.utility != Kind.Utility.ZERO_SUM:
        return "its two players' returns do not sum to zero"
    return None if kind.provides_observation_tensor else "it has no observation tensor"


class OpenSpielGame(ObjectGame):
    """A `pyspiel.Game` behind the `Game` interface."""

    def __init__(self, game: Any) -> None:
        super().__init__(game.observation_tensor_shape(), game.get_type().reward_model == Kind.RewardModel.TERMINAL)
        self.name: str = game.get_type().short_name
        self.parameters: dict[str, Any] = game.get_parameters()
        self.players: int = game.num_players()
        self.actions: int = game.num_distinct_actions()
        self.longest: int = game.max_game_length()
        self.max_return: float = max(-game.min_utility(), game.max_utility())
        self.has_chance: bool = game.get_type().chance_mode != Kind.ChanceMode.DETERMINISTIC
        self._game = game
        self._rules = rules_of(game)
        self._observer = make_observation(game)

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild from the game when Ray pickles this object, because the observer cannot be pickled."""
        return type(self), (self._game,)

    def new_state(self) -> State:
        return self._game.new_initial_state()

    def _observe(self, state: State, mover: int) -> Array:
        self._observer.set_from(state, mover)  # half the cost of `observation_tensor`, which builds a list
        tensor: Array = self._observer.tensor
        return tensor

    def adopt(self, states: Sequence[State]) -> Array:
        for state in states:
            if not isinstance(state, pyspiel.State):
                raise InputError(f"expected a pyspiel.State of {self._game}, not a {type(state).__name__}")
            states_game = state.get_game()
            if states_game is not self._game and rules_of(states_game) != self._rules:
                raise InputError(f"expected a state of {self._game}, not of {states_game}")
        return as_array(states)

    def rollout_search(self, simulations: int, seed: int) -> Callable[[State], int]:
        rollouts = pyspiel.RandomRolloutEvaluator(1, seed)
        bot = pyspiel.MCTSBot(self._game, rollouts, UCT_EXPLORATION, simulations, SEARCH_MEGABYTES, True, seed, False)
        return lambda state: int(bot.step(state))


def rules_of(game: Any) -> dict[str, Any]:
    """A game's name and its parameters but for the seed. They are equal for games that are played alike."""
    return _rules(_parameters(game))


def draws_own_chances(game: Any) -> bool:
    """Whether the game, or one that it wraps, has a generator of its own."""
    return _seeded(_parameters(game), 0) != _seeded(_parameters(game), 1)


def reseeded(game: Any, random: Random) -> Any:
    """A new copy of the game, whose seed is its old one mixed with a draw from `random`."""
    parameters = _seeded(_parameters(game), random.getrandbits(SEED_BITS))
    return pyspiel.load_game(parameters.pop("name"), parameters)


def _parameters(game: Any) -> dict[str, Any]:
    """With its name, as a game stands in the parameters of one that wraps it."""
    return {**game.get_parameters(), "name": game.get_type().short_name}


def _seed_key(name: str) -> str:
    """Outside Hanabi, which may draw its first player, a parameter `seed` chooses a variant of the rules."""
    return "seed" if name == "hanabi" else "rng_seed"


def _rules(parameters: Mapping[str, Any]) -> dict[str, Any]:
    name = parameters.get("name", "")
    filled = _defaults().get(name, {}) | dict(parameters)  # a game lists a default only once it has read it
    filled.pop(_seed_key(name), None)
    return {key: _rules(value) if isinstance(value, dict) else value for key, value in filled.items()}


def _seeded(parameters: Mapping[str, Any], seed: int) -> dict[str, Any]:
    name = parameters.get("name", "")
    seeded = {key: _seeded(value, seed) if isinstance(value, dict) else value for key, value in parameters.items()}
    if (key := _seed_key(name)) in _defaults().get(name, {}):
        seeded[key] = (parameters.get(key, 0) ^ seed) % 2**SEED_BITS
    return seeded


@cache
def _defaults() -> dict[str, dict[str, Any]]:
    """Each game's parameters, by its name."""
    return {kind.short_name: kind.parameter_specification for kind in pyspiel.registered_games()}
