"""`BatchedEnvironments` for self-play in a board game.

One policy plays both sides. A row's reward is that of the player who moved, and its discount is -1 where the turn
passes to the other player. Chance nodes are resolved between rows, so they have no row.
"""

import numpy as np

from actors.games.random_play import play_random, random_openings
from protocol.interfaces.game import OVER, REACHED_MAX_MOVES, Game, Positions, move_limit
from protocol.interfaces.task import Situation
from protocol.messages import Episode
from protocol.transport.packing import Array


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
