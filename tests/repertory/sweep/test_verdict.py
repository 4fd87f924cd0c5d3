"""How often a sweep names a winner, by simulation."""

import numpy as np
import pytest

from protocol.formats.run_folder import STATUS_FORMAT, RunStatus
from repertory._sweep.outcome import Outcome, Stage, judge


def winner(scores):
    """The clear winner of a grid with these scores, [trials, seeds], or None."""
    stages = [Stage.of([RunStatus(STATUS_FORMAT, "finished", score=score) for score in row]) for row in scores.tolist()]
    verdict = judge([Outcome(number, {}, "finished", one, None, 0, "") for number, one in enumerate(stages)], False)
    return None if verdict.doubt else verdict.best.number


@pytest.mark.parametrize(("trials", "seeds"), [(2, 2), (2, 3), (2, 4), (5, 3), (40, 3)])
@pytest.mark.parametrize("noise", ["equal", "unequal", "solved or not"])
def test_equal_trials_have_a_winner_at_most_about_one_time_in_twenty_however_many_they_are(noise, trials, seeds):
    random = np.random.default_rng(0)
    scores = random.normal(size=(400, trials, seeds))
    if noise == "unequal":
        scores *= np.geomspace(1, 10, trials)[:, None]
    elif noise == "solved or not":
        scores = (scores > 0).astype(float)
    # Two coins each fall the same way twice, and differently from one another, one time in eight.
    limit = 0.16 if (noise, seeds) == ("solved or not", 2) else 0.075
    assert np.mean([winner(one) is not None for one in scores]) < limit


def test_a_trial_that_is_far_better_wins_among_many():
    scores = np.random.default_rng(0).normal(size=(100, 20, 3))
    scores[:, 7] += 8
    winners = [winner(one) for one in scores]
    assert set(winners) <= {7, None} and winners.count(7) > 90
