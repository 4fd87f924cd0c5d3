"""The policy head: from a body's features to one distribution over all the parts of an action."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from protocol.interfaces.task import Task
from repertory.networks.bodies import Body, full_precision, leading
from repertory.networks.distributions import ActionDistribution, Categorical, Gaussian, MultiHead

M = TypeVar("M", bound=nn.Module)


class PerAction(nn.Module):
    """A last layer for actions that have features of their own, which gives [..., (actions + further) * outputs].

    A row is scored against a query from the `common` features (Vinyals et al., 2015). A user's logits stay as they are.
    With `level`, the common features also shift all those actions, which a softmax would not notice.
    """

    def __init__(
        self,
        task: Task,
        body: Body,
        common: int,
        outputs: int = 1,
        further: int = 0,
        level: bool = False,
        linear: Callable[[int, int], nn.Module] = nn.Linear,
    ) -> None:
        super().__init__()
        pointer = task.pointer if not body.settings.body else None
        self._before, after = (pointer.before, pointer.after) if pointer else (0, 0)
        self._common, self._per_action, self._outputs, self._levels = common, body.per_action, outputs, int(level)
        self.query = linear(common, body.per_action * outputs) if pointer or outputs > 1 else None
        others = self._levels + self._before + after + further
        self.others = linear(common, others * outputs) if others else None

    @property
    def bias(self) -> Tensor:
        """With `level`, it shifts every output."""
        return cast(nn.Linear, self.others).bias

    def forward(self, features: Tensor) -> Tensor:
        rows = features.flatten(0, -2)
        common, own = rows[:, : self._common], rows[:, self._common :]
        scores = own.reshape(own.shape[0], -1, self._per_action)
        if self.query is not None:
            query = self.query(common).reshape(-1, self._per_action, self._outputs)
            scores = scores @ query if self._outputs > 1 else (scores * query.transpose(1, 2)).sum(2, keepdim=True)
        if self.others is not None:
            others = self.others(common).reshape(own.shape[0], -1, self._outputs)
            scores = scores + others[:, :1] if self._levels else scores
            start = self._levels + self._before
            scores = torch.cat([others[:, self._levels : start], scores, others[:, start:]], 1)
        return scores.reshape(*features.shape[:-1], -1)


class ActionHead(nn.Module):
    """Maps features, [..., features], and the mask of legal actions, if any, to a distribution over the task's actions.

    With `std`, the standard deviation of continuous actions starts at that value, and is learned independently of the
    observation. Otherwise it is an output of the network. Given the `body`, it uses what that has for single actions.
    """

    def __init__(self, task: Task, features: int, std: float | None = None, body: Body | None = None) -> None:
        super().__init__()
        self._choices = task.choices
        self.logits, self.gaussian = policy_layers(task, features, body, outputs_std=std is None)
        self.log_std = None
        if task.continuous and std is not None:
            self.log_std = nn.Parameter(torch.full((task.actions,), math.log(std)))

    def forward(self, features: Tensor, legal: Tensor | None = None) -> ActionDistribution:
        return distribution_of(features, legal, self._choices, self.logits, self.gaussian, self.log_std)


def policy_layers(
    task: Task, features: int, body: Body | None = None, outputs_std: bool = True
) -> tuple[nn.Module | None, nn.Linear | None]:
    """The layer for the logits of all categorical heads, and that for the Gaussian. None where the task has none."""
    logits: nn.Module | None = None
    gaussian = None
    if body and body.per_action:
        features -= body.features - body.common
        logits = _near_zero(PerAction(task, body, features))
    elif task.choices:
        logits = _near_zero(nn.Linear(features, sum(task.choices)))
    if task.continuous:
        gaussian = _near_zero(nn.Linear(features, 2 * task.actions if outputs_std else task.actions))
    return logits, gaussian


def distribution_of(
    features: Tensor,
    legal: Tensor | None,
    choices: Sequence[int],
    logits: nn.Module | None,
    gaussian: nn.Linear | None,
    log_std: Tensor | None = None,
) -> ActionDistribution:
    """Apply the layers of `policy_layers`. `choices` has the size of each categorical head."""
    continuous = (
        Gaussian(full_precision(gaussian, leading(features, gaussian.in_features)), log_std) if gaussian else None
    )
    if logits is None:
        assert continuous
        return continuous
    if continuous is None and len(choices) == 1:
        return Categorical(full_precision(logits, features), legal)
    return MultiHead(full_precision(logits, features), legal, choices, continuous)


def _near_zero(layer: M) -> M:
    """Shrink a policy layer's initial weights, so that the first policy hardly depends on the observation."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(0.01)
    return layer
