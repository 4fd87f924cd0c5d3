"""Statistics over seeds: the interquartile mean, its 95% interval, and a test of the difference between two.

The mean follows Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical Precipice" (2021). Their
percentile bootstrap interval never exceeds the range of the runs, which for three runs misses the truth one time in
four. So the bootstrap gives only the standard error here, and Student's t the interval.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from protocol.formats.metrics import format_score
from protocol.transport.packing import Array

RESAMPLES = 2000
MAX_POINTS = 300
QUANTILE = 0.975  # of the upper end of a 95% interval


class Estimate(NamedTuple):
    """An interquartile mean over runs, and the ends of its 95% interval. One run has NaN for all but its value."""

    value: float
    low: float
    high: float
    standard_error: float
    runs: int

    def __str__(self) -> str:
        if self.runs == 1:
            return format_score(self.value)
        return f"{format_score(self.value)} ({format_score(self.low)} to {format_score(self.high)})"

    def clearly_above(self, other: "Estimate") -> bool:
        """Whether the 95% interval of the difference lies above 0, by Welch's t-test. Never with a single run."""
        if min(self.runs, other.runs) == 1:
            return False
        difference = self.value - other.value
        error = math.hypot(self.standard_error, other.standard_error)
        if error == 0:
            return difference > 0
        freedom = 1 / sum((one.standard_error / error) ** 4 / (one.runs - 1) for one in (self, other))
        return bool(difference > stdtrit(freedom, QUANTILE) * error)


def interquartile_mean(values: Array) -> Array:
    """The mean of each column without its lowest and highest quarter, and its 95% interval.

    values: [runs, points]. Returns [4, points]: the mean, the interval's low and high end, and the standard error.
    """
    runs = len(values)
    ranked = np.sort(values, axis=0)
    mean = ranked[runs // 4 : runs - runs // 4].mean(axis=0)
    error = _standard_error(ranked)
    margin = stdtrit(runs - 1, QUANTILE) * error
    return np.stack([mean, mean - margin, mean + margin, error])


def _standard_error(ranked: Array) -> Array:
    """The standard error of the interquartile mean. ranked: [runs, points], ascending in runs. Returns [points]."""
    runs = len(ranked)
    if runs == 1:
        return np.full(ranked.shape[1], np.nan)
    shifted = ranked - ranked[0]  # so that equal scores give exactly 0
    # Of fewer than four runs none is trimmed, and the plain mean's bootstrap variance is known exactly.
    variance = shifted.var(axis=0) / runs if runs < 4 else (_resample_weights(runs) @ shifted).var(axis=0)
    return np.asarray(np.sqrt(variance * runs / (runs - 1)))  # with Bessel's correction


@cache
def _resample_weights(runs: int) -> Array:
    """[RESAMPLES, runs]: the weight of each rank in the interquartile mean of each resample.

    Drawing ranks instead of runs lets all points share the resamples, and makes the bootstrap one matrix product.
    """
    ranks = np.sort(np.random.default_rng(0).integers(runs, size=(RESAMPLES, runs)), axis=1)
    kept = ranks[:, runs // 4 : runs - runs // 4]
    return np.array([np.bincount(row, minlength=runs) / len(row) for row in kept])


def estimate(scores: Sequence[float]) -> Estimate:
    """`interquartile_mean` of one score for each run."""
    value, low, high, error = interquartile_mean(np.array(scores, float)[:, None])[:, 0].tolist()
    return Estimate(value, low, high, error, len(scores))


def combine(curves: Sequence[Array], held: Sequence[bool]) -> Array:
    """Join the curves of several runs, each [points, 2 or more] with x ascending, into one.

    Each curve is interpolated linearly at the others' x. Past its end it drops out, or if `held` keeps its last value.
    Returns [5, points]: x, the mean and the ends of its interval, and the number of runs at that x. An x that only
    half of the runs reach, or fewer, is left out.
    """
    x = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    x = x[np.linspace(0, len(x) - 1, min(len(x), MAX_POINTS)).round().astype(int)]
    aligned = np.array(
        [
            np.interp(x, curve[:, 0], curve[:, 1], left=np.nan, right=None if holds else np.nan)
            for curve, holds in zip(curves, held, strict=True)
        ]
    )
    ranked = np.sort(aligned, axis=0)  # NaN goes last
    counts = np.isfinite(aligned).sum(axis=0)
    statistics = np.empty((3, len(x)))
    for count in np.unique(counts).tolist():
        statistics[:, counts == count] = interquartile_mean(ranked[:count, counts == count])[:3]
    return np.vstack([x, statistics, counts])[:, 2 * counts > counts.max()]
