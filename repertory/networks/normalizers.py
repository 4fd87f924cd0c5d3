"""Observation and reward normalisation, as modules of a network.

The learner updates their statistics, which are buffers, so they are published, saved and exported with the weights.
A normaliser that is not `enabled` changes nothing and has no state, so an algorithm calls it either way.
"""

from dataclasses import replace
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from protocol.algorithm import Context
from protocol.task import Task
from repertory.networks.inputs import Input, input_of, tensors_of

CLIP = 10.0  # the largest magnitude of a normalised observation or reward
MIN_VARIANCE = 1e-8
FLOAT32_RESOLUTION = 1e-6  # a deviation below this fraction of the mean is rounding error
MAX_HORIZON = 1000  # steps. It bounds the estimated return where nothing is discounted and no episode ends

NormalizeObservations = Annotated[
    bool,
    Meta(
        description="Standardise observations by their running mean and variance: a vector for each dimension, and an "
        "image for each channel."
    ),
]
NormalizeRewards = Annotated[
    bool,
    Meta(description="Divide rewards by the running root mean square of the discounted return, for learning only."),
]


class RunningMoments(nn.Module):
    """The mean and variance, [size], of all the values that it has been updated with. Calling it standardises."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    per_task = True  # the tasks of one run never share these statistics

    def __init__(self, size: int, initial_std: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.full((size,), initial_std**2))

    @torch.no_grad()
    def update(self, values: Tensor, context: Context, counted: Tensor | None = None) -> None:
        """Merge in the values, [..., size], of all learners (Chan et al., 1979), or those where `counted`, [...]."""
        values = values.reshape(-1, len(self.mean)).float()
        weight = torch.ones_like(values[:, :1]) if counted is None else counted.reshape(-1, 1).float()
        sums = context.sum_over_learners(torch.cat([weight.sum(0), (weight * values).sum(0)]))
        count = sums[0].clamp(min=1)
        mean = sums[1:] / count
        # A second pass, because float32 cannot take a small variance as the difference of two large squares.
        variance = context.sum_over_learners((weight * (values - mean).square()).sum(0)) / count
        self.count += sums[0].long()
        share = sums[0] / self.count.clamp(min=1)
        shift = mean - self.mean
        self.variance.copy_((1 - share) * self.variance + share * variance + share * (1 - share) * shift.square())
        self.mean += share * shift

    def forward(self, values: Tensor) -> Tensor:
        floor = MIN_VARIANCE + (FLOAT32_RESOLUTION * self.mean).square()
        return ((values.float() - self.mean) / (self.variance + floor).sqrt()).clamp(-CLIP, CLIP)


class ObservationNormalizer(nn.Module):
    """Standardises a network's input: a vector for each dimension, and an image for each channel.

    One-hots and boolean images are left alone. Build the bodies behind it for `normalized_task`.
    """

    is_one_hot: Tensor | None

    def __init__(self, task: Task, enabled: bool = True) -> None:
        super().__init__()
        self._names = [name for name, frame in task.frames.items() if enabled and frame.dtype != "bool"]
        is_one_hot = torch.from_numpy(task.one_hots.category >= 0) if enabled and task.one_hots else None
        if is_one_hot is not None and is_one_hot.all():
            self._names.remove("observation")
            is_one_hot = None
        self.moments = nn.ModuleList(
            RunningMoments(task.frames[name].shape[-1], 1 / task.scales[name]) for name in self._names
        )
        self.register_buffer("is_one_hot", is_one_hot, persistent=False)

    def update(self, observation: Input, context: Context) -> None:
        """Add a batch's observations, with any leading axes, to the statistics. Every learner must call this."""
        tensors = tensors_of(observation)
        for name, moments in zip(self._names, self.moments, strict=True):
            assert isinstance(moments, RunningMoments)
            moments.update(tensors[name], context)

    def forward(self, observation: Input) -> Input:
        if not self._names:
            return observation
        given = tensors_of(observation)
        result = given | {name: moments(given[name]) for name, moments in zip(self._names, self.moments, strict=True)}
        if self.is_one_hot is not None:
            result["observation"] = torch.where(self.is_one_hot, given["observation"], result["observation"])
        return input_of(result)


def normalized_task(task: Task, enabled: bool) -> Task:
    """The task as the layers behind an `ObservationNormalizer` see it: its images need no further scaling."""
    if not enabled:
        return task
    return replace(task, scale=1.0, images={name: replace(image, scale=1.0) for name, image in task.images.items()})


class RewardNormalizer(nn.Module):
    """Divides rewards by the root mean square of the discounted return, so that values are near 1 in size.

    Replay gives steps in any order, so the return's size is computed from the moments of single steps, as if the steps
    were independent. Rewards are not shifted, which would change the best policy.
    """

    def __init__(self, gamma: float, enabled: bool = True) -> None:
        super().__init__()
        self._gamma = min(gamma, 1 - 1 / MAX_HORIZON)
        self.moments = RunningMoments(2) if enabled else None  # of a step's reward, and of whether its episode goes on

    @property
    def enabled(self) -> bool:
        return self.moments is not None

    def update(self, reward: Tensor, discount: Tensor, last: Tensor, context: Context) -> None:
        """Add a batch's rows, as three columns of one shape, to the statistics. Every learner must call this."""
        if self.moments is not None:
            self.moments.update(torch.stack([reward, discount.abs()], -1), context, counted=~last)

    @property
    def scale(self) -> Tensor | float:
        """What rewards are divided by. It is 1 until a reward other than 0 has been seen."""
        if self.moments is None:
            return 1.0
        mean_reward, continues = self.moments.mean[0], self.moments.mean[1]
        # Take the first two moments of G = r + gamma * continues * G', where G' is distributed as G.
        mean_return = mean_reward / (1 - self._gamma * continues)
        cross_term = 2 * self._gamma * continues * mean_reward * mean_return
        mean_square = (self.moments.variance[0] + mean_reward.square() + cross_term) / (1 - self._gamma**2 * continues)
        return torch.where(mean_square > 0, mean_square.sqrt(), 1.0)

    def forward(self, reward: Tensor) -> Tensor:
        if self.moments is None:
            return reward
        return (reward / self.scale).clamp(-CLIP, CLIP)
