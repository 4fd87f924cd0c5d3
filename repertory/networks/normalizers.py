"""Observation and reward normalisation, as modules of a network.

The learner updates their statistics, which are buffers, so they are published, saved and exported with the weights.
A normaliser that is not `enabled` changes nothing and has no state, so an algorithm calls it either way.
"""

from dataclasses import replace
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from protocol.interfaces.inputs import Input, input_of, tensors_of
from protocol.interfaces.job import Context
from protocol.interfaces.task import Part, Task
from repertory.networks.encoders import shown_parts
from repertory.networks.statistics import RowStandardizer, RunningMoments, Standardizer, coprime_step

MAX_PIXELS = 2**16  # of a batch of images, or rows of a batch of sets, that enter the statistics
ROW_MARKS = {"set": 1, "edges": 3}  # the values that start a row, and are no features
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


def statistics_due(context: Context) -> bool:
    """Whether a job that replays each step many times should add this batch's observations to the statistics."""
    return context.steps < 100 or context.steps % 8 == 0


class ObservationNormalizer(nn.Module):
    """Standardises a network's input: a vector for each dimension, an image for each channel, and a set's features.

    An achieved and a desired goal get the same statistics, so that equal goals stay equal. One-hots in the main vector,
    boolean images, words and padding are left alone. Build the bodies behind it for `normalized_task`.
    """

    is_one_hot: Tensor | None
    swapped_goals: Tensor | None

    def __init__(self, task: Task, enabled: bool = True) -> None:
        super().__init__()
        parts = shown_parts(task.for_critic)
        self._parts = {name: part for name, part in parts.items() if enabled and _standardised_values(part)}
        is_one_hot = torch.from_numpy(task.one_hots.category >= 0) if enabled and task.one_hots else None
        if is_one_hot is not None and is_one_hot.all():
            del self._parts["observation"]
            is_one_hot = None
        self.moments = nn.ModuleList()
        for part in self._parts.values():
            dtype = torch.float64 if part.frame.dtype == "float64" else torch.float32
            kind = RowStandardizer if part.kind in ROW_MARKS else Standardizer
            self.moments.append(kind(_standardised_values(part), 1 / part.scale, dtype))
        self.register_buffer("is_one_hot", is_one_hot, persistent=False)
        swapped_goals = torch.tensor(task.swapped_goals) if enabled and task.swapped_goals else None
        self.register_buffer("swapped_goals", swapped_goals, persistent=False)

    def update(self, observation: Input, context: Context, counted: Tensor | None = None) -> None:
        """Add a batch's observations, with any leading axes, to the statistics. Every learner must call this.

        `counted` has some of those axes, and is False for rows that are no real steps, such as `last` rows.
        """
        tensors = tensors_of(observation)
        for (name, part), moments in zip(self._parts.items(), self.moments, strict=True):
            assert isinstance(moments, Standardizer)
            values = tensors[name].flatten(0, -2)
            step = 1 if part.kind == "vector" else coprime_step(len(values), MAX_PIXELS)
            weights = None
            if counted is not None:
                rows = torch.arange(0, len(values), step, device=values.device) // (len(values) // counted.numel())
                weights = counted.flatten()[rows]
            if marks := ROW_MARKS.get(part.kind):
                present = values[::step, 0] > 0
                values, weights = values[:, marks:], present if weights is None else present & weights
            moments.update(values[::step], context, weights)
            if name == "observation" and self.swapped_goals is not None:
                moments.update(values[:, self.swapped_goals], context, weights)

    def forward(self, observation: Input) -> Input:
        """It may lack the privileged parts."""
        if not self._parts:
            return observation
        given = tensors_of(observation)
        result = dict(given)
        for (name, part), moments in zip(self._parts.items(), self.moments, strict=True):
            if name in given and (marks := ROW_MARKS.get(part.kind)):
                kept = given[name][..., :marks].float()
                result[name] = torch.cat([kept, moments(given[name][..., marks:]) * kept[..., :1]], -1)
            elif name in given:
                result[name] = moments(given[name])
        if self.is_one_hot is not None:
            result["observation"] = torch.where(self.is_one_hot, given["observation"].float(), result["observation"])
        return input_of(result)


def _standardised_values(part: Part) -> int:
    """How many there are along its last axis."""
    if part.kind == "words" or part.frame.dtype == "bool":
        return 0
    return part.frame.shape[-1] - ROW_MARKS.get(part.kind, 0)


def normalized_task(task: Task, enabled: bool) -> Task:
    """The task as the layers behind an `ObservationNormalizer` see it: its images need no further scaling."""
    if not enabled:
        return task
    return replace(task, scale=1.0, parts={name: replace(part, scale=1.0) for name, part in task.parts.items()})


class RewardNormalizer(nn.Module):
    """Divides rewards by the root mean square of the discounted return, so that values are near 1 in size.

    Replay gives steps in any order, so the return's size is computed from the moments of single steps, as if the steps
    were independent. Rewards are neither shifted nor clipped, as either would change the best policy.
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
        return torch.where(mean_square > 0, mean_square.sqrt(), 1.0).float()

    def forward(self, reward: Tensor) -> Tensor:
        return reward if self.moments is None else reward / self.scale
