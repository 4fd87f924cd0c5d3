"""Running statistics, as modules whose buffers are published, saved and exported with a network's weights.

They are kept in float64, and no threshold in them is absolute, so they work alike in any units.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from protocol.interfaces.job import Context

LINEAR_RANGE = 5.0  # standard deviations. Further out a standardised value grows as a logarithm
LIMIT = 15.0  # of a standardised value. It is reached at 22,000 standard deviations
SENTINEL_DISTANCE = 100.0  # standard deviations of the other values
# A deviation below this fraction of the mean is rounding error.
RESOLUTION = {torch.float32: 1e-7, torch.float64: 1e-14}
MEDIAN_ROWS = 4096  # of a batch, that are sorted
MEDIAN_DEVIATIONS = 2.0  # the largest scale of a set's feature. A normal one's standard deviation is 1.5 of them
FLOAT32 = torch.finfo(torch.float32)


class Moments(NamedTuple):
    """The count, the mean and the variance of some values, each [size]."""

    total: Tensor
    mean: Tensor
    variance: Tensor

    @staticmethod
    def of(values: Tensor, weights: Tensor, context: Context) -> "Moments":
        """Of the `values`, [rows, size], of all learners. Each counts as often as `weights`, of that shape, says."""
        total, weighted = context.sum_over_learners(torch.stack([weights.sum(0), (weights * values).sum(0)]))
        mean = weighted / total.clamp(min=1)
        # A second pass, because a small variance is lost in the difference of two large squares.
        squares = context.sum_over_learners((weights * (values - mean).square()).sum(0))
        return Moments(total, mean, squares / total.clamp(min=1))

    def merged(self, other: "Moments") -> "Moments":
        """Of both sets of values together (Chan et al., 1979)."""
        total = self.total + other.total
        share = other.total / total.clamp(min=1)
        between = share * (1 - share) * (other.mean - self.mean).square()
        return Moments(total, self.mean.lerp(other.mean, share), self.variance.lerp(other.variance, share) + between)


class RunningMoments(nn.Module):
    """The moments, [size], of all the values that it has been updated with."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    per_task = True  # the tasks of one run never share these statistics

    def __init__(self, size: int) -> None:
        super().__init__()
        for name in ("count", "mean", "variance"):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))

    @property
    def moments(self) -> Moments:
        return Moments(self.count, self.mean, self.variance)

    @torch.no_grad()
    def update(self, values: Tensor, context: Context, counted: Tensor | None = None) -> None:
        """Merge in the values, [..., size], of all learners, or those where `counted`, [...]."""
        values = values.reshape(-1, len(self.mean)).double()
        weights = torch.ones_like(values) if counted is None else counted.reshape(-1, 1).double().expand_as(values)
        self._add(values, weights, context)

    def _add(self, values: Tensor, weights: Tensor, context: Context) -> None:
        for buffer, new in zip(self.moments, self.moments.merged(Moments.of(values, weights, context)), strict=True):
            buffer.copy_(new)


class Standardizer(RunningMoments):
    """Maps values, [..., size], of `dtype` to float32 values of mean 0 and variance 1 in each dimension.

    Far values are compressed and not clipped, so that two rare ones stay apart. A sentinel, such as the 1e30 of a range
    finder that sees nothing, would make all other readings look alike. So the two lowest and the two highest values are
    counted apart from `moments`, and each sets the scale only if it lies near the rest.
    """

    extremes: Tensor  # [2, 2, size]: the lowest and the highest value, and then the next two
    extreme_counts: Tensor
    center: Tensor
    scale: Tensor
    linear_range: Tensor
    limit: Tensor
    min_variance: Tensor

    def __init__(self, size: int, initial_scale: float = 1.0, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(size)
        for name in ("extremes", "extreme_counts"):
            self.register_buffer(name, torch.zeros(2, 2, size, dtype=torch.float64))
        self.register_buffer("center", torch.zeros(size, dtype=dtype))
        self.register_buffer("scale", torch.full((size,), initial_scale, dtype=dtype))
        # Buffers, because trained weights act as they should only with the values that they were trained under.
        for name, value in (("linear_range", LINEAR_RANGE), ("limit", LIMIT), ("min_variance", 0.0)):
            self.register_buffer(name, torch.tensor(value))

    def _add(self, values: Tensor, weights: Tensor, context: Context) -> None:
        # The extremes so far rejoin the values, and enter the moments once a new one has passed them.
        learners = context.sum_over_learners(weights.new_ones(()))
        values = torch.cat([values, self.extremes.flatten(0, 1)])
        weights = torch.cat([weights, self.extreme_counts.flatten(0, 1) / learners])
        for extremes, counts in zip(self.extremes, self.extreme_counts, strict=True):
            signed = torch.stack([-values, values]).where(weights > 0, -FLOAT32.max)
            minus_lowest, highest = context.max_over_learners(signed.amax(1))
            at_highest = values == highest
            at_extreme = torch.stack([(values == -minus_lowest) & ~at_highest, at_highest])
            extremes.copy_(torch.stack([-minus_lowest, highest]))
            counts.copy_(context.sum_over_learners((weights * at_extreme).sum(1)))
            weights = weights * ~at_extreme.any(0)
        super()._add(values, weights, context)

        total, mean, variance = self._without_sentinels()
        scale = (variance + self._rounding(mean) + self.min_variance).sqrt().clamp(FLOAT32.tiny, FLOAT32.max)
        self.center.copy_(mean)
        self.scale.copy_(scale.where(total > 0, self.scale))

    def _without_sentinels(self) -> Moments:
        """Add the extremes to the moments from the inside out, each unless it lies far from the values inside it."""
        inner = self.moments
        no_variance = torch.zeros_like(self.extremes[0])
        for depth in (1, 0):
            extremes, counts = self.extremes[depth], self.extreme_counts[depth]
            # Where the inner values are all equal they give no scale, so the other end's extremes are added to them.
            needs_others = inner.variance <= self._rounding(inner.mean)
            rest = inner
            for others, other_counts in zip(self.extremes[: depth + 1], self.extreme_counts, strict=False):
                rest = rest.merged(Moments(other_counts.flip(0) * needs_others, others.flip(0), no_variance))
            is_far = (extremes - rest.mean).square() > SENTINEL_DISTANCE**2 * rest.variance
            is_sentinel = is_far & (rest.variance > self._rounding(rest.mean))
            for extreme in zip(counts * ~is_sentinel, extremes, no_variance, strict=True):
                inner = inner.merged(Moments(*extreme))
        return inner

    def _rounding(self, mean: Tensor) -> Tensor:
        return (RESOLUTION[self.center.dtype] * mean).square()

    def forward(self, values: Tensor) -> Tensor:
        deviations = ((values - self.center) / self.scale).float()
        near = deviations.clamp(-self.linear_range, self.linear_range)
        return (near + near.sign() * (deviations - near).abs().log1p()).clamp(-self.limit, self.limit)


class RowStandardizer(Standardizer):
    """A `Standardizer` for the features of a set, which goes by medians where they have long tails.

    A row that a policy never picks stays and ages, and would make the differences between all others look tiny.
    """

    def __init__(self, size: int, initial_scale: float = 1.0, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(size, initial_scale, dtype)
        self.medians = RunningMoments(size)  # of each batch
        self.deviations = RunningMoments(size)  # each batch's median distance from that, unless it is 0

    def _add(self, values: Tensor, weights: Tensor, context: Context) -> None:
        super()._add(values, weights, context)
        step = coprime_step(len(values), MEDIAN_ROWS)
        values, counted = values[::step], weights[::step] > 0
        count = counted.sum(0, keepdim=True).double()
        median = _median(values, counted)
        deviation = _median((values - median).abs(), counted)
        self.medians._add(median, count, context)
        self.deviations._add(deviation, count * (deviation > 0), context)
        self.center.copy_(self.medians.mean.where(self.medians.count > 0, self.center))
        widest = (MEDIAN_DEVIATIONS * self.deviations.mean).where(self.deviations.count > 0, torch.inf)
        self.scale.copy_(self.scale.minimum(widest).clamp(min=FLOAT32.tiny))


def _median(values: Tensor, counted: Tensor) -> Tensor:
    """[1, size]: of the `counted` values, [rows, size], or 0 where there are none."""
    count = counted.sum(0, keepdim=True)
    ascending = values.where(counted, torch.inf).sort(0).values
    return ascending.gather(0, (count - 1).clamp(min=0) // 2).where(count > 0, 0)


def coprime_step(rows: int, most: int) -> int:
    """A stride that leaves at most so many rows. It shares no factor with their axes, so it visits all places."""
    step = math.ceil(rows / most)
    while math.gcd(step, rows) > 1:
        step += 1
    return step
