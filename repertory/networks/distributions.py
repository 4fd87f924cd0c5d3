"""Distributions over actions, each built from a network's outputs.

`Categorical`, `Gaussian` and their product `MultiHead` give log-probabilities, for policy gradients. `PowerSpherical`
and `BetaBox` give reparameterised samples of a planner's params, for gradients through a critic. All have closed-form
entropies.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Beta
from torch.nn import functional

ILLEGAL_LOGIT = -1e9  # finite, so that an empty mask gives a uniform policy and no NaN
LOG_STD_RANGE = (-3.0, 1.0)
LOG_SQRT_2PI = 0.5 * math.log(math.tau)
MAX_CONCENTRATION = 1e5


class Categorical:
    """A distribution over the legal ones of a set of discrete actions. logits, legal: [..., actions]."""

    def __init__(self, logits: Tensor, legal: Tensor | None) -> None:
        if legal is not None:
            logits = logits.masked_fill(~legal, ILLEGAL_LOGIT)
        self._log_probabilities = logits.log_softmax(-1)

    def probabilities(self) -> Tensor:
        return self._log_probabilities.exp()

    def mode(self) -> Tensor:
        return self._log_probabilities.argmax(-1)

    def sample(self) -> Tensor:
        uniform = torch.rand_like(self._log_probabilities).clamp(min=1e-20)  # ONNX has no exponential distribution
        gumbel_noise = -(-uniform.log()).log()
        return (self._log_probabilities + gumbel_noise).argmax(-1)

    def log_probability(self, action: Tensor) -> Tensor:
        return self._log_probabilities.gather(-1, action.long()[..., None]).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self._log_probabilities.exp() * self._log_probabilities).sum(-1)

    def divergence(self, other: Self) -> Tensor:
        """KL(self || other), for two distributions with the same mask."""
        return (self.probabilities() * (self._log_probabilities - other._log_probabilities)).sum(-1)

    def log_barrier(self) -> Tensor:
        """KL(uniform || self) over the legal actions. It grows without bound as one of them dies out."""
        legal = self._log_probabilities > ILLEGAL_LOGIT / 2
        count = legal.sum(-1)
        return -(self._log_probabilities * legal).sum(-1) / count - count.log()


class Gaussian:
    """A diagonal Gaussian. outputs: [..., 2 * size], the means and then the unbounded log standard deviations.

    If `log_std`, [size], is given, `outputs` holds only the means.
    """

    def __init__(self, outputs: Tensor, log_std: Tensor | None = None) -> None:
        if log_std is None:
            self._mean, unbounded = outputs.chunk(2, -1)
            low, high = LOG_STD_RANGE
            self._log_std = low + (high - low) * (unbounded + 1).sigmoid()
        else:
            self._mean = outputs
            self._log_std = log_std.expand_as(outputs)

    def probabilities(self) -> None:
        """None, as it has no discrete actions."""

    def mode(self) -> Tensor:
        return self._mean

    def sample(self, noise: Tensor | None = None) -> Tensor:
        return self._mean + self._log_std.exp() * (torch.randn_like(self._mean) if noise is None else noise)

    def log_probability(self, action: Tensor) -> Tensor:
        deviation = (action - self._mean) * (-self._log_std).exp()
        return -(deviation.square() / 2 + self._log_std + LOG_SQRT_2PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self._log_std + LOG_SQRT_2PI + 0.5).sum(-1)

    def divergence(self, other: Self) -> Tensor:
        """KL(self || other)."""
        log_ratio = self._log_std - other._log_std
        deviation = (self._mean - other._mean) * (-other._log_std).exp()
        return (((2 * log_ratio).exp() + deviation.square() - 1) / 2 - log_ratio).sum(-1)

    def log_barrier(self) -> Tensor:
        """0, as it has no discrete actions."""
        return torch.zeros_like(self._mean[..., 0])


class MultiHead:
    """Independent categorical heads of the sizes `choices`, and perhaps a Gaussian, as one distribution.

    logits, legal: [..., sum(choices)]. An action is [..., heads + size]: each head's index, then the Gaussian's values.
    """

    def __init__(self, logits: Tensor, legal: Tensor | None, choices: Sequence[int], gaussian: Gaussian | None) -> None:
        if legal is not None:
            logits = logits.masked_fill(~legal, ILLEGAL_LOGIT)
        self._gaussian = gaussian
        # Neighbouring heads of one size are computed together, so that a MultiBinary of any length is one operation.
        groups = [(len(list(heads)), size) for size, heads in groupby(choices)]
        self._heads_in_group = [heads for heads, _ in groups]
        self._groups = []
        start = 0
        for heads, size in groups:
            # Indexed and not reshaped, because the ONNX exporter would take the batch's size for a constant.
            columns = torch.arange(start, start + heads * size, device=logits.device).view(heads, size)
            self._groups.append(Categorical(logits[..., columns], None))
            start += heads * size

    def probabilities(self) -> Tensor:
        """[..., sum(choices)]: those of each categorical head, concatenated."""
        return torch.cat([group.probabilities().flatten(-2) for group in self._groups], -1)

    def mode(self) -> Tensor:
        indices = torch.cat([group.mode() for group in self._groups], -1)
        return torch.cat([indices.float(), self._gaussian.mode()], -1) if self._gaussian else indices

    def sample(self, noise: Tensor | None = None) -> Tensor:
        """`noise` is the Gaussian's."""
        indices = torch.cat([group.sample() for group in self._groups], -1)
        return torch.cat([indices.float(), self._gaussian.sample(noise)], -1) if self._gaussian else indices

    def log_probability(self, action: Tensor) -> Tensor:
        heads = sum(self._heads_in_group)
        indices = action[..., :heads].split_with_sizes(self._heads_in_group, -1)
        terms = [group.log_probability(index) for group, index in zip(self._groups, indices, strict=True)]
        total = torch.cat(terms, -1).sum(-1)
        return total + self._gaussian.log_probability(action[..., heads:]) if self._gaussian else total

    def entropy(self) -> Tensor:
        total = torch.cat([group.entropy() for group in self._groups], -1).sum(-1)
        return total + self._gaussian.entropy() if self._gaussian else total

    def divergence(self, other: Self) -> Tensor:
        """KL(self || other), for two distributions with the same mask."""
        pairs = zip(self._groups, other._groups, strict=True)
        total = torch.cat([ours.divergence(theirs) for ours, theirs in pairs], -1).sum(-1)
        return total + self._gaussian.divergence(other._gaussian) if self._gaussian and other._gaussian else total

    def log_barrier(self) -> Tensor:
        """The sum of the categorical heads' log barriers."""
        return torch.cat([group.log_barrier() for group in self._groups], -1).sum(-1)


ActionDistribution = Categorical | Gaussian | MultiHead


def _concentration(outputs: Tensor, initial: float) -> Tensor:
    """Map the last output to a concentration, which is `initial` for an output of 0.

    A sigmoid bounds it, because a clamp would have no gradient at the bound.
    """
    return MAX_CONCENTRATION * (outputs[..., -1] + math.log(initial / (MAX_CONCENTRATION - initial))).sigmoid()


def _draw_beta(alpha: Tensor, beta: Tensor) -> Tensor:
    """Draw a reparameterised sample of a Beta distribution.

    At high concentrations the gradient is a small difference of large terms, and needs float64. The CPU's kernel
    always computes it so, but CUDA's uses the precision of its inputs.
    """
    dtype = alpha.dtype if alpha.is_cpu else torch.float64
    return Beta(alpha.to(dtype), beta.to(dtype), validate_args=False).rsample().to(alpha.dtype)


class PowerSpherical:
    """Unit vectors x, with a density in proportion to (1 + mode . x) ^ concentration (De Cao and Aziz, 2020).

    outputs: [batch, groups, size + 1], a direction and then the concentration. Samples are [batch, groups, size].
    """

    def __init__(self, outputs: Tensor, first_concentration: float) -> None:
        self.mode = functional.normalize(outputs[..., :-1], dim=-1)
        self.concentration = _concentration(outputs, first_concentration)
        self._beta = self.degrees_of_freedom(self.mode.shape[-1]) / 2

    @staticmethod
    def degrees_of_freedom(size: int) -> int:
        return size - 1

    @staticmethod
    def uniform(like: Tensor) -> Tensor:
        return functional.normalize(torch.randn_like(like), dim=-1)

    def sample(self) -> Tensor:
        # Sample around the first axis, the pole. `away` is (1 - pole . x) / 2, which float32 resolves far better
        # near 0 than its complement near 1.
        away = _draw_beta(torch.full_like(self.concentration, self._beta), self._beta + self.concentration)[..., None]
        across = 2 * (away * (1 - away)).clamp(min=1e-12).sqrt() * self.uniform(self.mode[..., 1:])
        about_pole = torch.cat([1 - 2 * away, across], -1)
        # A Householder reflection takes the pole to the mode or to its opposite. `side` picks the one of the two
        # whose normal cannot be zero.
        side = torch.where(self.mode[..., :1] < 0, -1.0, 1.0)
        mirror = functional.normalize(torch.cat([self.mode[..., :1] + side, self.mode[..., 1:]], -1), dim=-1)
        return side * (2 * (mirror * about_pole).sum(-1, keepdim=True) * mirror - about_pole)

    def entropy(self) -> Tensor:
        kappa, beta = self.concentration.double(), self._beta
        alpha = kappa + beta
        log_normaliser = beta * math.log(4 * math.pi) + alpha.lgamma() - (alpha + beta).lgamma()
        return (log_normaliser - kappa * (alpha.digamma() - (alpha + beta).digamma())).float()


class BetaBox:
    """Points of a box from -1 to 1, with a Beta distribution along each axis.

    outputs: [batch, groups, size + 1], the mode before a tanh and then the concentration. Samples are
    [batch, groups, size].
    """

    def __init__(self, outputs: Tensor, first_concentration: float) -> None:
        self.mode = outputs[..., :-1].tanh()
        self.concentration = _concentration(outputs, first_concentration)
        self._alpha, self._beta = (1 + self.concentration[..., None] * (1 + side * self.mode) / 2 for side in (1, -1))

    @staticmethod
    def degrees_of_freedom(size: int) -> int:
        return size

    @staticmethod
    def uniform(like: Tensor) -> Tensor:
        return 2 * torch.rand_like(like) - 1

    def sample(self) -> Tensor:
        return 2 * _draw_beta(self._alpha, self._beta) - 1

    def entropy(self) -> Tensor:
        on_unit_interval: Tensor = Beta(self._alpha.double(), self._beta.double(), validate_args=False).entropy()
        return (on_unit_interval + math.log(2)).sum(-1).float()
