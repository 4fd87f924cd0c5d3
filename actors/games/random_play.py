"""Random moves and chance outcomes in a batch of positions."""

import numpy as np

from protocol.errors import InputError
from protocol.interfaces.game import CHANCE, OVER, Game, Positions
from protocol.transport.packing import Array

MAX_OPENING_TRIES = 100


def random_openings(game: Game, count: int, random: np.random.Generator, fewest: int, most: int) -> Array:
    """`count` states after `fewest` to `most` random moves, in each of which a player is to move.

    An opening that ends the game is played again, with any number of moves up to `most`.
    """
    states = game.initial(count)
    missing = np.arange(count)
    for _ in range(MAX_OPENING_TRIES):
        moves = random.integers(fewest, most + 1, size=len(missing))
        states[missing] = play_random(game, game.initial(len(missing)), random, moves)
        missing = missing[game.inspect(states[missing]).mover == OVER]
        if not len(missing):
            return states
        fewest = 0
    raise InputError(f"{game.name} is over before a player can move. Lower actors.opening_moves")


def play_random(game: Game, states: Array, random: np.random.Generator, moves: Array | int = 0) -> Array:
    """In place, play `moves` uniformly random moves in each state, and resolve every chance node."""
    active = np.arange(len(states))
    left = np.full(len(states), moves)
    while len(active):
        positions = game.inspect(states[active])
        moving = (positions.mover >= 0) & (left[active] > 0)
        advancing = moving | (positions.mover == CHANCE)
        left[active] -= moving
        active = active[advancing]
        if len(active):
            states[active] = game.play(states[active], sample_moves(positions, advancing, random))
    return states


def sample_moves(positions: Positions, which: Array, random: np.random.Generator) -> Array:
    """For each state in the mask `which`, a uniformly random move, or a chance outcome by its probability."""
    cumulative = np.append(0.0, np.cumsum(positions.chances, dtype=np.float64))
    stop = np.cumsum(positions.counts)[which]
    low, high = cumulative[stop - positions.counts[which]], cumulative[stop]
    drawn = np.searchsorted(cumulative, random.uniform(low, high), "right") - 1
    return np.asarray(positions.moves[np.minimum(drawn, stop - 1)])
