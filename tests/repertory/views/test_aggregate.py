"""Intervals over seeds, and the comparison of two."""

import math

import numpy as np
import pytest
from scipy import stats

from repertory._views.aggregate import estimate, interquartile_mean


def test_the_interquartile_mean_and_its_standard_error_match_a_plain_bootstrap():
    def plain(values):
        return np.mean(sorted(values)[len(values) // 4 : len(values) - len(values) // 4])

    assert estimate([1000, 1, 2, 4, 6, 8, 9, -1000]).value == 5
    random = np.random.default_rng(1)
    scores = random.normal(100, 10, 21)
    resampled = [plain(random.choice(scores, len(scores))) for _ in range(5000)]
    assert estimate(scores).value == pytest.approx(plain(scores))
    assert estimate(scores).standard_error == pytest.approx(np.std(resampled) * math.sqrt(21 / 20), rel=0.05)


def test_three_seeds_have_students_interval_and_one_seed_has_none():
    margin = 4.302653 / math.sqrt(3)
    assert estimate([1, 2, 3])[:3] == pytest.approx((2, 2 - margin, 2 + margin))
    one = estimate([3])
    assert math.isnan(one.low) and math.isnan(one.high) and str(one) == "3.0"
    assert not one.clearly_above(estimate([0, 0, 0])) and not estimate([9, 9, 9]).clearly_above(one)


@pytest.mark.parametrize("runs", [2, 3, 4, 5, 8, 20])
@pytest.mark.parametrize(("distribution", "least"), [("normal", 0.94), ("lognormal", 0.92), ("uniform", 0.91)])
def test_the_interval_holds_the_true_value_about_95_times_in_100(distribution, least, runs):
    draw = getattr(np.random.default_rng(0), distribution)
    truth = stats.trim_mean(draw(size=200_000), 0.25)
    _, low, high, _ = interquartile_mean(draw(size=(runs, 4000)))
    assert least < np.mean((low <= truth) & (truth <= high)) < 0.985


def test_a_seed_that_the_mean_trims_still_widens_the_interval():
    assert estimate([0, 500, 500, 500]).low < 250
    assert not estimate([0, 500, 500, 500]).clearly_above(estimate([0, 0, 0, 500]))


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_one_estimate_is_clearly_above_another_where_welchs_test_says_so(unit):
    random = np.random.default_rng(0)
    pairs = [(random.normal(4, 2, 3), random.normal(0, 1, 2)) for _ in range(100)]
    expected = [stats.ttest_ind(*pair, equal_var=False, alternative="greater").pvalue < 0.025 for pair in pairs]
    assert [estimate(unit * one).clearly_above(estimate(unit * other)) for one, other in pairs] == expected
    assert 10 < sum(expected) < 90
