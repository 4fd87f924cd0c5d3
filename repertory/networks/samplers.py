"""Distributions over a planner's params, with reparameterised samples and closed-form entropies.

Each takes a network's outputs, [batch, groups, size + 1], of which the last sets the concentration.
"""

import math

import torch
from torch import Tensor
from torch.distributions import Beta
from torch.nn import functional

MAX_CONCENTRATION = 1e5


def _concentration(outputs: Tensor, first: float) -> Tensor:
    """`first` for an output of 0. It levels off, so that its gradient never vanishes at a clamp."""
    return MAX_CONCENTRATION * (outputs[..., -1] + math.log(first / (MAX_CONCENTRATION - first))).sigmoid()


def _draw_beta(alpha: Tensor, beta: Tensor) -> Tensor:
    """A reparameterised sample. At high concentrations its gradient is a small difference of large terms.

    The CPU's kernel works that out in float64, and CUDA's in the precision of its inputs.
    """
    dtype = alpha.dtype if alpha.is_cpu else torch.float64
    return Beta(alpha.to(dtype), beta.to(dtype), validate_args=False).rsample().to(alpha.dtype)


class PowerSpherical:
    """Unit vectors x, with a density in proportion to (1 + mode . x) ^ concentration (De Cao and Aziz, 2020)."""

    def __init__(self, outputs: Tensor, first_concentration: float) -> None:
        self.mode = functional.normalize(outputs[..., :-1], dim=-1)
        self.concentration = _concentration(outputs, first_concentration)
        self._beta = self.freedom(self.mode.shape[-1]) / 2

    @staticmethod
    def freedom(size: int) -> int:
        return size - 1

    @staticmethod
    def uniform(like: Tensor) -> Tensor:
        return functional.normalize(torch.randn_like(like), dim=-1)

    def sample(self) -> Tensor:
        # (1 - mode . x) / 2 is drawn, as float32 resolves it far better near 0 than its complement near 1.
        away = _draw_beta(torch.full_like(self.concentration, self._beta), self._beta + self.concentration)[..., None]
        across = 2 * (away * (1 - away)).clamp(min=1e-12).sqrt() * self.uniform(self.mode[..., 1:])
        about_pole = torch.cat([1 - 2 * away, across], -1)
        # Of the two reflections that take the pole to the mode or its opposite, the one that cannot degenerate.
        side = torch.where(self.mode[..., :1] < 0, -1.0, 1.0)
        mirror = functional.normalize(torch.cat([self.mode[..., :1] + side, self.mode[..., 1:]], -1), dim=-1)
        return side * (2 * (mirror * about_pole).sum(-1, keepdim=True) * mirror - about_pole)

    def entropy(self) -> Tensor:
        kappa, beta = self.concentration.double(), self._beta
        alpha = kappa + beta
        log_normaliser = beta * math.log(4 * math.pi) + alpha.lgamma() - (alpha + beta).lgamma()
        return (log_normaliser - kappa * (alpha.digamma() - (alpha + beta).digamma())).float()


class BetaBox:
    """Points of a box from -1 to 1, with a Beta distribution along each axis."""

    def __init__(self, outputs: Tensor, first_concentration: float) -> None:
        self.mode = outputs[..., :-1].tanh()
        self.concentration = _concentration(outputs, first_concentration)
        self._shapes = [1 + self.concentration[..., None] * (1 + side * self.mode) / 2 for side in (1, -1)]

    @staticmethod
    def freedom(size: int) -> int:
        return size

    @staticmethod
    def uniform(like: Tensor) -> Tensor:
        return 2 * torch.rand_like(like) - 1

    def sample(self) -> Tensor:
        return 2 * _draw_beta(self._shapes[0], self._shapes[1]) - 1

    def entropy(self) -> Tensor:
        unit: Tensor = Beta(self._shapes[0].double(), self._shapes[1].double(), validate_args=False).entropy()
        return (unit + math.log(2)).sum(-1).float()
