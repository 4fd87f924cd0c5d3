"""Elo ratings from match results: the Bradley-Terry model, fitted by Newton's method."""

import math
from collections.abc import Sequence

import numpy as np

from actors.evaluation.match import Tally

ELO_PER_LOGIT = 400 / math.log(10)
Name = tuple[str, float]  # a kind of player and a number, such as ("mcts", 100)
Result = tuple[Name, Name, Tally]  # the tally is from the first player's side


def ratings(results: Sequence[Result], anchor: Name) -> dict[Name, tuple[float, float]]:
    """Each player's Elo above `anchor`, and half the width of its 95% interval.

    A draw is half a win. Each match gains one drawn game, so that a clean sweep gives a finite rating.
    """
    names = list(dict.fromkeys(name for *pair, _ in results for name in pair if name != anchor))
    # [matches, players]: 1 for the first player, -1 for the second. The anchor has no column, so its strength is 0.
    design = np.array([[(name == one) - (name == other) for name in names] for one, other, _ in results], float)
    games = np.array([tally.games + 1 for *_, tally in results])
    points = np.array([tally.points + 0.5 for *_, tally in results])
    strength = np.zeros(len(names))
    for _ in range(100):
        expected = 1 / (1 + np.exp(-design @ strength))
        information = design.T * (games * expected * (1 - expected)) @ design
        # The ridge term gives a player with no chain of matches to the anchor a huge interval instead of an error.
        covariance = np.linalg.inv(information + 1e-9 * np.eye(len(names)))
        step = covariance @ design.T @ (points - games * expected)
        strength += step / max(1.0, np.abs(step).max())
        if np.abs(step).max() < 1e-6:
            break
    spread = 1.96 * np.sqrt(covariance.diagonal())
    fitted = zip((ELO_PER_LOGIT * strength).tolist(), (ELO_PER_LOGIT * spread).tolist(), strict=True)
    return {anchor: (0.0, 0.0), **dict(zip(names, fitted, strict=True))}
