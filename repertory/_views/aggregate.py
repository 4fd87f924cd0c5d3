"""Statistics over seeds: the interquartile mean, and its bootstrap interval.

They follow Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical Precipice" (2021).
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from protocol.transport.packing import Array

RESAMPLES = 2000
MAX_POINTS = 300


class Estimate(NamedTuple):
    """An interquartile mean, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


def interquartile_mean(values: Array) -> Array:
    """The mean of each column without its lowest and highest quarter, and a 95% percentile bootstrap interval.

    values: [runs, points]. Returns [3, points]: the mean, and the interval's low and high end.
    """
    ranked = np.sort(values, axis=0)
    cut = len(values) // 4
    low, high = np.quantile(_resample_weights(len(values)) @ ranked, (0.025, 0.975), axis=0)
    return np.stack([ranked[cut : len(values) - cut].mean(axis=0), low, high])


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
    return Estimate(*interquartile_mean(np.array(scores, float)[:, None])[:, 0].tolist())


def combine(curves: Sequence[Array], held: Sequence[bool]) -> Array:
    """Join the curves of several runs, each [points, 2 or more] with x ascending, into one.

    Each curve is interpolated linearly at the others' x. Past its end it drops out, or if `held` keeps its last value.
    Returns [5, points]: x, the three rows of `interquartile_mean`, and the number of runs at that x. An x that only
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
        statistics[:, counts == count] = interquartile_mean(ranked[:count, counts == count])
    return np.vstack([x, statistics, counts])[:, 2 * counts > counts.max()]
