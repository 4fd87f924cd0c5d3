"""The policy head: from a body's features to one distribution over all the parts of an action."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from protocol.interfaces.task import Task
from repertory.networks.bodies import full_precision
from repertory.networks.distributions import ActionDistribution, Categorical, Gaussian, MultiHead


class ActionHead(nn.Module):
    """Maps features, [..., features], and the mask of legal actions, if any, to a distribution over the task's actions.

    With `std`, the standard deviation of continuous actions starts at that value, and is learned independently of the
    observation. Otherwise it is an output of the network.
    """

    def __init__(self, task: Task, features: int, std: float | None = None) -> None:
        super().__init__()
        self._choices = task.choices
        self.logits, self.gaussian = policy_layers(task, features, outputs_std=std is None)
        self.log_std = None
        if task.continuous and std is not None:
            self.log_std = nn.Parameter(torch.full((task.actions,), math.log(std)))

    def forward(self, features: Tensor, legal: Tensor | None = None) -> ActionDistribution:
        return distribution_of(features, legal, self._choices, self.logits, self.gaussian, self.log_std)


def policy_layers(task: Task, features: int, outputs_std: bool = True) -> tuple[nn.Linear | None, nn.Linear | None]:
    """The layer for the logits of all categorical heads, and that for the Gaussian. None where the task has none."""
    logits = None
    gaussian = None
    if task.choices:
        logits = _near_zero(nn.Linear(features, sum(task.choices)))
    if task.continuous:
        gaussian = _near_zero(nn.Linear(features, 2 * task.actions if outputs_std else task.actions))
    return logits, gaussian


def distribution_of(
    features: Tensor,
    legal: Tensor | None,
    choices: Sequence[int],
    logits: nn.Linear | None,
    gaussian: nn.Linear | None,
    log_std: Tensor | None = None,
) -> ActionDistribution:
    """Apply the layers of `policy_layers`. `choices` has the size of each categorical head."""
    continuous = Gaussian(full_precision(gaussian, features), log_std) if gaussian else None
    if logits is None:
        assert continuous
        return continuous
    if continuous is None and len(choices) == 1:
        return Categorical(full_precision(logits, features), legal)
    return MultiHead(full_precision(logits, features), legal, choices, continuous)


def _near_zero(layer: nn.Linear) -> nn.Linear:
    """Shrink a policy layer's initial weights, so that the first policy hardly depends on the observation."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(0.01)
    return layer
