"""Elo ratings from match results: the Bradley-Terry model, fitted by Newton's method."""

import math
from collections.abc import Sequence

import numpy as np

from actors.evaluation.play import Tally
from protocol.transport.packing import Array

ELO_PER_LOGIT = 400 / math.log(10)
Name = tuple[str | float, float]  # a player, such as ("mcts", 100)
Result = tuple[Name, Name, Tally]  # the tally is from the first player's side


class Fit:
    """The strengths, in logits above `anchor`, that make these results most likely, and their covariance.

    A draw is half a win. Each match gains one drawn game, so that a clean sweep gives a finite rating.
    """

    def __init__(self, results: Sequence[Result], anchor: Name) -> None:
        names = dict.fromkeys([anchor, *(name for *pair, _ in results for name in pair)])
        self.index = {name: index for index, name in enumerate(names)}
        design = self._contrasts([(one, other) for one, other, _ in results])[:, 1:]  # the anchor's strength is 0
        games = np.array([tally.games + 1 for *_, tally in results])
        points = np.array([tally.points + 0.5 for *_, tally in results])
        strength = np.zeros(design.shape[1])
        for _ in range(100):
            expected = 1 / (1 + np.exp(-design @ strength))
            information = design.T * (games * expected * (1 - expected)) @ design
            # The ridge term gives a player with no chain of matches to the anchor a huge interval instead of an error.
            covariance = np.linalg.inv(information + 1e-9 * np.eye(len(strength)))
            step = covariance @ design.T @ (points - games * expected)
            strength += step / max(1.0, np.abs(step).max())
            if np.abs(step).max() < 1e-6:
                break
        self._strength = np.pad(strength, (1, 0))
        self._covariance = np.pad(covariance, (1, 0))

    def _contrasts(self, pairs: Sequence[tuple[Name, Name]]) -> Array:
        """[pairs, players]: 1 for a pair's first player, and -1 for its second."""
        unit = np.eye(len(self.index))
        return np.array([unit[self.index[one]] - unit[self.index[other]] for one, other in pairs])

    def rating(self, name: Name) -> tuple[float, float]:
        """A player's Elo, and half the width of its 95% interval."""
        index = self.index[name]
        spread = 1.96 * math.sqrt(self._covariance[index, index])
        return ELO_PER_LOGIT * float(self._strength[index]), ELO_PER_LOGIT * spread

    def most_informative(self, pairs: Sequence[tuple[Name, Name]], games: int, about: Name) -> int:
        """The index of the pair whose match of `games` games would most reduce the variance of `about`'s rating."""
        contrasts = self._contrasts(pairs)
        expected = 1 / (1 + np.exp(-np.abs(contrasts @ self._strength)))
        information = games * expected * (1 - expected)
        covariances = contrasts @ self._covariance
        # The Sherman-Morrison formula, for the one term that the match adds to the information matrix.
        variances = (covariances * contrasts).sum(1)
        gains = information * covariances[:, self.index[about]] ** 2 / (1 + information * variances)
        return int(gains.argmax())


def match_rating(tally: Tally) -> dict[str, float]:
    """The first player's Elo above the second, and half the width of its 95% interval."""
    one, other = ("player", 0), ("player", 1)
    elo, interval = Fit([(one, other, tally)], anchor=other).rating(one)
    return {"elo": elo, "elo_interval": interval}
