"""The one loop behind every evaluation, match and video, and the results that it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

import numpy as np
import torch

from actors.environments.info_columns import SUCCESS
from protocol.errors import InputError
from protocol.interfaces.game import REACHED_MAX_MOVES
from protocol.process.lifecycle import PROGRESS, building
from protocol.transport.packing import Array

T = TypeVar("T")
P = TypeVar("P")  # a player, of the form that an arena takes
Work = Generator[bool, None, T]  # yields False after each small piece, so that the evaluator's step never blocks
OnStep = Callable[[int, Array], None]


def finish(work: Work[T]) -> T:
    """Do all of the work at once."""
    while True:
        PROGRESS.count += 1
        try:
            next(work)
        except StopIteration as end:
            return cast(T, end.value)


@dataclass(frozen=True)
class Ending:
    """How one game went. An episode of a single agent is a game with one seat."""

    returns: Sequence[float]  # of each seat
    length: int
    statistics: Mapping[str, float] = field(default_factory=dict)
    error: str = ""  # what the environment raised, if that ended the game
    cut_off: bool = False


class Arena(ABC, Generic[P]):
    """`count` environments that step together, as `play` sees them."""

    count: int
    limit: int  # the length at which a game is cut off
    returns: Array  # [count, seats], of the games under way
    lengths: Array  # [count]
    steps_per_yield = 1  # about as much work as a step of an actor, so that a serial run shares its turns fairly

    @abstractmethod
    def reset(self, seed: np.random.SeedSequence) -> None:
        """Begin a game in each environment."""

    @abstractmethod
    def choose(self, players: Sequence[P], seating: Array, playing: Array, random: np.random.Generator) -> None:
        """Ask the players for actions. seating: [count, seats]. playing: [count], True for the games that count."""

    @abstractmethod
    def step(self) -> Mapping[int, Ending]:
        """Play the chosen actions. Returns the games that ended, by their environment's index."""

    def close(self) -> None:
        """Release the environments."""


@dataclass
class Tally:
    """A match's results, from the side of the first of its two players."""

    wins: int = 0
    draws: int = 0
    losses: int = 0
    cut_off: int = 0  # the games that reached the limit on moves, which in a board game are draws

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def points(self) -> float:
        return self.wins + self.draws / 2

    def __str__(self) -> str:
        cut_off = f" ({self.cut_off} cut off)" if self.cut_off else ""
        return f"{self.wins} won, {self.draws} drawn{cut_off}, {self.losses} lost"


class Results:
    """The games of one `play`, in the order of their seeds, so that they pair up with those of another policy.

    A game in which the environment raised counts as player 0's worst, since an error must never pay.
    """

    def __init__(self, endings: Sequence[Ending], seating: Array) -> None:
        self.endings = endings
        self.ours = seating == 0  # [games, seats], True for the seats of player 0
        self.returns = np.array([one.returns for one in endings], np.float64)  # [games, seats]
        self.lengths = np.array([one.length for one in endings])
        self.statistics = [one.statistics for one in endings]
        self.errors = {game: one.error for game, one in enumerate(endings) if one.error}
        self.cut_off = sum(one.cut_off or bool(one.statistics.get(REACHED_MAX_MOVES)) for one in endings)
        worst = self.scores.argmin()
        own = self.scores[worst]
        others = own if self.ours[worst].all() else self.returns[worst, ~self.ours[worst]].mean()
        for game in self.errors:
            self.returns[game] = np.where(self.ours[game], own, others)

    @property
    def scores(self) -> Array:
        """[games]: the mean return of player 0's seats."""
        return np.asarray(self.returns.mean(1, where=self.ours))

    def scored_by(self, name: str) -> Array:
        """[games]: by this `evaluation.score`. A game that does not report it has failed, or counts as the worst."""
        if name == "return":
            return self.scores
        if name == "success":
            return np.array([one.get(SUCCESS, 0.0) for one in self.statistics])
        given = [one[name] for one in self.statistics if name in one]
        if not given:
            names = ", ".join(sorted({key for one in self.statistics for key in one})) or "none"
            raise InputError(f"evaluation.score is {name!r}, which no episode reported. Their statistics are: {names}")
        worst = min(given)
        return np.array([one.get(name, worst) for one in self.statistics])

    @property
    def tally(self) -> Tally:
        """Player 0 wins a game if its score is above the mean return of the other seats."""
        signs = np.sign((self.scores - self.returns.mean(1, where=~self.ours)).round(9)).tolist()
        return Tally(signs.count(1), signs.count(0), signs.count(-1), self.cut_off)

    def summary(self) -> dict[str, float]:
        """The JSON keys that every evaluation reports."""
        scores = self.scores
        return {
            "episodes": len(scores),
            "mean_return": float(scores.mean()),
            "std_return": float((scores - scores[0]).std()),  # exactly 0 if all are equal
            "min_return": float(scores.min()),
            "max_return": float(scores.max()),
            "mean_length": float(self.lengths.mean()),
            "cut_off": self.cut_off,
        }


def unwatched(steps: int, playing: Array) -> None:
    """The `on_step` of games that nobody watches."""


def play(
    arena: Arena[P],
    players: Sequence[P],
    seating: Array,
    seed: np.random.SeedSequence,
    on_step: OnStep = unwatched,
) -> Work[Results]:
    """Play one game for each row of `seating`, [games, seats], which holds each seat's index in `players`.

    Games are played in rounds of one for each environment, as counting the first to finish would favour short ones.
    `on_step` gets the round's steps so far, starting with 0, and a mask of the environments that are still playing.
    """
    random = np.random.default_rng(seed)
    endings: dict[int, Ending] = {}
    for start in range(0, len(seating), arena.count):
        with building():  # many simulators start on their first reset
            arena.reset(seed.spawn(1)[0])
        seated = np.resize(seating[start:], (arena.count, seating.shape[1]))
        playing = np.arange(arena.count) < len(seating) - start
        steps = 0
        on_step(steps, playing)
        while playing.any():
            # Policies sample from torch's generator, which in a serial run is also the actors' and the learner's.
            with torch.random.fork_rng(devices=[]), torch.inference_mode():
                torch.default_generator.manual_seed(int(random.integers(2**62)))
                arena.choose(players, seated, playing, random)
            ended = dict(arena.step())
            for index in np.flatnonzero(playing & (arena.lengths >= arena.limit)).tolist():
                ended.setdefault(index, Ending(arena.returns[index].tolist(), int(arena.lengths[index]), cut_off=True))
            endings |= {start + index: ending for index, ending in ended.items() if playing[index]}
            playing[list(ended)] = False
            on_step(steps + 1, playing)
            if steps % arena.steps_per_yield == 0:
                yield False
            steps += 1
    return Results([endings[game] for game in range(len(seating))], seating)


def alone(games: int, seats: int = 1) -> Array:
    """The seating in which player 0 has every seat."""
    return np.zeros((games, seats), np.int64)
