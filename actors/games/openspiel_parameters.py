"""Tells an OpenSpiel game's rules from the seed of the chances that it draws itself. Both are among its parameters."""

from collections.abc import Mapping
from functools import cache
from random import Random
from typing import Any

import pyspiel

SEED_BITS = 30  # a seed is a 32-bit int in OpenSpiel, to which some games add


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
