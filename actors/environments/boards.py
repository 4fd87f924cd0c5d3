"""`BatchedEnvironments` for self-play in a board game.

One policy plays both sides. A row's reward is that of the player who moved, and its discount is -1 where the turn
passes to the other player. Chance nodes are resolved between rows, so they have no row.
"""

import numpy as np

from protocol.errors import InputError
from protocol.game import CHANCE, OVER, REACHED_MAX_MOVES, Game, Positions, move_limit
from protocol.messages import Episode
from protocol.task import Situation
from protocol.transport.packing import Array

MAX_OPENING_TRIES = 100


class Boards:
    """A batch of games.

    Each starts with up to `opening_moves` random moves, and is truncated after `max_moves` more, unless that is 0.
    """

    situation: Situation

    def __init__(self, game: Game, count: int, max_moves: int, opening_moves: int = 0) -> None:
        self.count = count
        self.actions = game.actions
        self._game = game
        self._max_moves = move_limit(max_moves, game.longest)
        self.time_limit: int | None = self._max_moves
        self.raised: dict[int, tuple[float, int, str]] = {}  # a game's error is its role's
        self._opening_moves = opening_moves

    def reset(self, seed: np.random.SeedSequence) -> None:
        self._random = np.random.default_rng(seed)
        self.ended = np.zeros(self.count, np.bool_)
        self.scores = np.zeros(self.count)
        self.lengths = np.zeros(self.count, np.int64)
        self._set_states(self._openings(self.count), first=~self.ended)

    def step(self, actions: Array) -> dict[str, Array]:
        situation = self.situation
        before = self._positions
        last = self.ended
        playing = ~self.ended
        states = self._states.copy()
        states[playing] = play_random(self._game, self._game.play(states[playing], actions[playing]), self._random)
        if last.any():
            states[last] = self._openings(int(last.sum()))
        self._set_states(states, first=last)
        after = self._positions
        over = after.mover == OVER
        self.scores = after.score
        self.lengths = (self.lengths + 1) * playing
        self.ended = over | (self.lengths >= self._max_moves)
        assert situation.legal is not None
        return {
            "observation": before.observation,
            "action": (actions * playing).astype(np.int32),
            "reward": (before.side * (after.score - before.score) * playing).astype(np.float32),
            "discount": (before.side * after.side * (playing & ~over)).astype(np.float32),
            "last": last,
            "legal": situation.legal,
        }

    def random_actions(self, random: np.random.Generator) -> Array:
        return self.situation.random_actions(random, self.actions)

    def episodes(self) -> list[Episode]:
        """The results of the games that the last step ended."""
        cut_off = self._positions.mover != OVER
        return [
            Episode(float(self.scores[board]), int(self.lengths[board]), {REACHED_MAX_MOVES: float(cut_off[board])})
            for board in np.flatnonzero(self.ended)
        ]

    def _set_states(self, states: Array, first: Array) -> None:
        self._states = states
        self._positions = self._game.inspect(states)
        self.situation = situation_of(self._game, states, self._positions, first)

    def _openings(self, count: int) -> Array:
        return random_openings(self._game, count, self._random, 0, self._opening_moves)

    def close(self) -> None:
        """There is nothing to release."""


def situation_of(game: Game, states: Array, positions: Positions, first: Array) -> Situation:
    """A policy's input for these states, given what `game.inspect` reported about them."""
    return Situation(positions.observation[:, None], positions.legal(game.actions), first, states)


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
