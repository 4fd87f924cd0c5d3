"""A generator of a planner's params, and a critic of the value that the planner will find with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from repertory.networks.bodies import full_precision

MIN_SIGMA = 0.05  # the likelihood would otherwise let values that are certain drown out all others


@dataclass(frozen=True)
class Sizes:
    context: int
    particle: int  # 0 without a belief
    groups: int  # of params, each with a distribution of its own
    group: int
    hidden: Sequence[int]
    particle_hidden: Sequence[int]


def _layers(inputs: int, widths: Sequence[int]) -> nn.Sequential:
    pairs = pairwise([inputs, *widths])
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))))


class Situated(nn.Module):
    """The context, beside the mean of the encoded particles, whose order so has no effect."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.particles = _layers(sizes.particle, sizes.particle_hidden) if sizes.particle else None
        self.features = sizes.context + (sizes.particle_hidden[-1] if sizes.particle else 0)

    def forward(self, context: Tensor, state: Tensor | None) -> Tensor:
        return context if self.particles is None else torch.cat([context, self.particles(state).mean(1)], 1)


class Generator(nn.Module):
    trained: Tensor  # False until the first update

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.situated = Situated(sizes)
        self.body = _layers(self.situated.features, sizes.hidden)
        self.head = nn.Linear(sizes.hidden[-1], sizes.groups * (sizes.group + 1))
        self._groups = sizes.groups
        self.register_buffer("trained", torch.tensor(False))

    def forward(self, context: Tensor, state: Tensor | None) -> Tensor:
        """[batch, groups, group + 1], for a sampler."""
        features = self.body(self.situated(context, state))
        return torch.unflatten(full_precision(self.head, features), 1, (self._groups, -1))


class Critic(nn.Module):
    """If the groups are `interchangeable`, each is judged with the situation alone, and the judgements are pooled."""

    def __init__(self, sizes: Sizes, interchangeable: bool) -> None:
        super().__init__()
        first, *others = sizes.hidden
        self._group = sizes.group if interchangeable else sizes.groups * sizes.group
        self.situated = Situated(sizes)
        self.situation = nn.Linear(self.situated.features, first)
        self.params = nn.Linear(self._group, first, bias=False)
        self.each = _layers(first, others[:-1])
        self.together = _layers([first, *others[:-1]][-1], others[-1:])
        self.head = nn.Linear(sizes.hidden[-1], 2)

    def forward(self, context: Tensor, state: Tensor | None, params: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of a Gaussian, [batch]. params: [batch, groups * group]."""
        situation = self.situation(self.situated(context, state))[:, None]
        each = self.each((situation + self.params(params.unflatten(1, (-1, self._group)))).relu_())
        mean, spread = full_precision(self.head, self.together(each.max(1).values)).unbind(1)
        return mean, MIN_SIGMA + functional.softplus(spread)
