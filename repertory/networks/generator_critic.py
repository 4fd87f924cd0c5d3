"""MAGIC's networks: a generator of a planner's params, and a critic of the value that it finds with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from protocol.interfaces.job import Context
from repertory.networks.bodies import full_precision
from repertory.networks.statistics import Standardizer

MIN_SIGMA = 0.05  # without a floor, near-deterministic values would dominate the critic's likelihood


@dataclass(frozen=True)
class Sizes:
    """The sizes of both networks. Params are [groups, group_size], and each group has its own distribution."""

    context: int
    particle: int  # numbers in one particle of the belief; 0 without a belief
    groups: int
    group_size: int
    hidden: Sequence[int]  # widths of the dense layers
    particle_hidden: Sequence[int]  # widths of the particle encoder's layers
    dtype: torch.dtype = torch.float32  # of the context and the particles


def _mlp(inputs: int, widths: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *widths]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class BeliefEncoder(nn.Module):
    """Concatenates the context with the mean of the encoded particles, so the particles' order has no effect.

    context: [batch, context]. state: [batch, particles, particle], or None without a belief. Gives [batch, features].
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.particles = _mlp(sizes.particle, sizes.particle_hidden) if sizes.particle else None
        self.features = sizes.context + (sizes.particle_hidden[-1] if sizes.particle else 0)

    def forward(self, context: Tensor, state: Tensor | None) -> Tensor:
        if self.particles is None:
            return context
        return torch.cat([context, self.particles(state).mean(1)], 1)


class BeliefNormalizer(nn.Module):
    """If `enabled`, standardises the context and the particles, which all share their statistics."""

    def __init__(self, sizes: Sizes, enabled: bool) -> None:
        super().__init__()
        self.context = Standardizer(sizes.context, dtype=sizes.dtype) if enabled else None
        self.particles = Standardizer(sizes.particle, dtype=sizes.dtype) if enabled and sizes.particle else None

    def update(self, context: Tensor, state: Tensor | None, learner: Context) -> None:
        if self.context:
            self.context.update(context, learner)
        if self.particles and state is not None:
            self.particles.update(state, learner)

    def forward(self, context: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.context:
            context = self.context(context)
        if self.particles:
            state = self.particles(state)
        return context, state


class Generator(nn.Module):
    """Maps a context and a belief to the parameters of a distribution over the planner's params."""

    trained: Tensor  # False until the first update

    def __init__(self, sizes: Sizes, normalize: bool = False) -> None:
        super().__init__()
        self.normalizer = BeliefNormalizer(sizes, normalize)  # the caller applies it, for the critic too
        self.situated = BeliefEncoder(sizes)
        self.body = _mlp(self.situated.features, sizes.hidden)
        self.head = nn.Linear(sizes.hidden[-1], sizes.groups * (sizes.group_size + 1))
        self._groups = sizes.groups
        self.register_buffer("trained", torch.tensor(False))

    def forward(self, context: Tensor, state: Tensor | None) -> Tensor:
        """Return [batch, groups, group_size + 1], which `PowerSpherical` or `BetaBox` takes."""
        features = self.body(self.situated(context, state))
        return torch.unflatten(full_precision(self.head, features), 1, (self._groups, -1))


class Critic(nn.Module):
    """Predicts the planner's value as a Gaussian, from a context, a belief and params.

    If the groups are `interchangeable`, the layers `each` encode every group separately, and the layers `together`
    take the maximum over groups. Otherwise all params count as one group.
    """

    def __init__(self, sizes: Sizes, interchangeable: bool) -> None:
        super().__init__()
        first, *others = sizes.hidden
        self._group_size = sizes.group_size if interchangeable else sizes.groups * sizes.group_size
        self.situated = BeliefEncoder(sizes)
        self.situation = nn.Linear(self.situated.features, first)
        self.params = nn.Linear(self._group_size, first, bias=False)
        self.each = _mlp(first, others[:-1])
        pooled_width = sizes.hidden[-2] if others else first
        self.together = _mlp(pooled_width, others[-1:])
        self.head = nn.Linear(sizes.hidden[-1], 2)

    def forward(self, context: Tensor, state: Tensor | None, params: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value's mean and standard deviation, each [batch]. params: [batch, groups * group_size]."""
        situation = self.situation(self.situated(context, state))[:, None]
        groups = params.unflatten(1, (-1, self._group_size))
        pooled = self.each((situation + self.params(groups)).relu_()).max(1).values
        mean, raw_sigma = full_precision(self.head, self.together(pooled)).unbind(1)
        return mean, MIN_SIGMA + functional.softplus(raw_sigma)
