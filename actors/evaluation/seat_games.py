"""Plays evaluation games in an environment with several agents, where each seat has its own player."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from actors.environments.multi_agent.seats import Seats
from protocol.algorithm import Policy
from protocol.game import REACHED_MAX_MOVES
from protocol.transport.packing import Array


class SeatGames:
    """One game for each row of `seating`, [games, agents], which holds each seat's index among its policy's `players`.

    Games are played in rounds of one for each environment, as counting the first to finish would favour short ones.
    """

    def __init__(self, seats: Seats, players: Mapping[str, Sequence[Policy]], seating: Array, max_steps: int) -> None:
        self.returns = np.zeros(seating.shape)
        self.lengths = np.zeros(len(seating), np.int64)
        self.statistics: list[dict[str, float]] = []  # of the games that ended
        self.cut_off = 0  # games that reached `max_steps` or `env.max_moves`
        self.errors: dict[int, str] = {}  # by game: what the environment raised in it
        self._seats = seats
        self._players = players
        self._seating = seating
        self._max_steps = max_steps

    def play(self, seed: np.random.SeedSequence) -> Iterator[bool]:
        """Play all the games, yielding False before each step."""
        seats = self._seats
        random = np.random.default_rng(seed)
        for start in range(0, len(self._seating), seats.count):
            seats.reset(seed.spawn(1)[0])
            seating = np.resize(self._seating[start:], seats.returns.shape)
            playing = set(range(min(seats.count, len(self._seating) - start)))
            for _ in range(self._max_steps):
                yield False
                self._choose(seating, random)
                for index, result in seats.step().finished.items():
                    if index in playing:
                        playing.remove(index)
                        self.returns[start + index] = result.returns
                        self.lengths[start + index] = result.length
                        if result.error:
                            self.errors[start + index] = result.error
                            continue
                        self.statistics.append(result.statistics)
                        self.cut_off += int(result.statistics.get(REACHED_MAX_MOVES, 0))
                if not playing:
                    break
            for index in playing:
                self.returns[start + index] = seats.returns[index]
                self.lengths[start + index] = seats.lengths[index]
                self.cut_off += 1
        self._score_errors()

    def _score_errors(self) -> None:
        """A game in which the environment raised counts as player 0's worst, since an error must never pay."""
        if not self.errors:
            return
        ours = self._seating == 0
        worst = self.returns.mean(1, where=ours).argmin()
        own = self.returns[worst, ours[worst]].mean()
        others = own if ours[worst].all() else self.returns[worst, ~ours[worst]].mean()
        for game in self.errors:
            self.returns[game] = np.where(ours[game], own, others)

    def totals(self) -> Array:
        """The sum of the agents' returns in each game that no error ended."""
        return np.delete(self.returns.sum(1), list(self.errors))

    def _choose(self, seating: Array, random: np.random.Generator) -> None:
        # Policies sample from torch's generator, which in a serial run is also the actors' and the learner's.
        with torch.random.fork_rng(devices=[]), torch.inference_mode():
            torch.default_generator.manual_seed(int(random.integers(2**62)))
            for name in self._seats.views:
                self._seats.choose(name, self._players[name], seating, 1.0)
