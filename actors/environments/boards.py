"""Many board games that each give one row of the storage model at each step, as `Environments` does.

Both seats are played by one policy. A row's reward is its mover's, and its discount is -1 where the mover changes.
Chance is played out between rows, so it never has one.
"""

import numpy as np

from protocol.errors import InputError
from protocol.game import CHANCE, OVER, Game, Positions
from protocol.messages import Episode
from protocol.task import Situation
from protocol.transport.packing import Array

MAX_OPENING_TRIES = 100


class Boards:
    """Each game starts with up to `opening_moves` random moves, and is cut off after `max_moves` more."""

    situation: Situation

    def __init__(self, game: Game, count: int, max_moves: int, opening_moves: int = 0) -> None:
        self.count, self.actions = count, game.actions
        self._game, self._max_moves, self._opening_moves = game, max_moves, opening_moves

    def reset(self, seed: np.random.SeedSequence) -> None:
        self._random = np.random.default_rng(seed)
        self.ended = np.zeros(self.count, np.bool_)  # the situation is a game's final one
        self.scores, self.lengths = np.zeros(self.count), np.zeros(self.count, np.int64)  # player 0's
        self._show(self._openings(self.count), first=~self.ended)

    def step(self, actions: Array) -> dict[str, Array]:
        shown, before, last, playing = self.situation, self._positions, self.ended, ~self.ended
        states = self._states.copy()
        states[playing] = self._settle(self._game.play(states[playing], actions[playing]))
        if last.any():
            states[last] = self._openings(int(last.sum()))
        self._show(states, first=last)
        after = self._positions
        over = after.mover == OVER
        self.scores, self.lengths = after.score, (self.lengths + 1) * playing
        self.ended = over | (self.lengths >= self._max_moves)
        assert shown.legal is not None
        return {
            "observation": before.observation,
            "action": (actions * playing).astype(np.int32),
            "reward": (before.side * (after.score - before.score) * playing).astype(np.float32),
            "discount": (before.side * after.side * (playing & ~over)).astype(np.float32),
            "last": last,
            "legal": shown.legal,
        }

    def random_actions(self, random: np.random.Generator) -> Array:
        return self.situation.random_actions(random, self.actions)

    def episodes(self) -> list[Episode]:
        """Those that the last step ended."""
        return [Episode(float(self.scores[board]), int(self.lengths[board])) for board in np.flatnonzero(self.ended)]

    def _show(self, states: Array, first: Array) -> None:
        self._states, self._positions = states, self._game.inspect(states)
        self.situation = situation_of(self._game, states, self._positions, first)

    def _openings(self, count: int) -> Array:
        states, wanted = self._game.initial(count), np.arange(count)
        for _ in range(MAX_OPENING_TRIES):  # a random opening may end the game
            fresh = self._game.initial(len(wanted))
            states[wanted] = self._settle(fresh, self._random.integers(self._opening_moves + 1, size=len(wanted)))
            wanted = wanted[self._game.inspect(states[wanted]).mover == OVER]
            if not len(wanted):
                return states
        raise InputError(f"{self._game.name} is over before a player can move. Lower actors.opening_moves")

    def _settle(self, states: Array, random_moves: Array | int = 0) -> Array:
        """Play out chance, and each game's random moves."""
        active, left = np.arange(len(states)), np.full(len(states), random_moves)
        while len(active):
            positions = self._game.inspect(states[active])
            moving = (positions.mover >= 0) & (left[active] > 0)
            going = moving | (positions.mover == CHANCE)
            left[active] -= moving
            if len(active := active[going]):
                states[active] = self._game.play(states[active], self._draw(positions, going))
        return states

    def _draw(self, positions: Positions, which: Array) -> Array:
        """A move or outcome for each of those states, in proportion to its chance."""
        running = np.append(0.0, np.cumsum(positions.chances, dtype=np.float64))
        stop = np.cumsum(positions.counts)[which]
        low, high = running[stop - positions.counts[which]], running[stop]
        drawn = np.searchsorted(running, self._random.uniform(low, high), "right") - 1
        return np.asarray(positions.moves[np.minimum(drawn, stop - 1)])

    def close(self) -> None:
        """There is nothing to release."""


def situation_of(game: Game, states: Array, positions: Positions, first: Array) -> Situation:
    return Situation(positions.observation[:, None], positions.legal(game.actions), first, states)
