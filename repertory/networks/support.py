"""A scalar as a distribution over a squashed scale (Schrittwieser et al., 2020, appendix F)."""

import torch
from torch import Tensor, nn

from repertory.estimators.targets import project

EPSILON = 0.001


def squash(value: Tensor) -> Tensor:
    """h of Pohlen et al., 2018."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + EPSILON * value


def unsquash(squashed: Tensor) -> Tensor:
    # The paper's form subtracts two numbers near 1, which leaves float32 four digits. This one is equal to it.
    shifted = squashed.abs() + 1 + EPSILON
    root = 2 * shifted / (1 + (1 + 4 * EPSILON * shifted).sqrt())
    return squashed.sign() * (root * root - 1)


class Support(nn.Module):
    points: Tensor
    from_settings = ("points",)  # so a warm start does not copy them

    def __init__(self, limit: float, atoms: int) -> None:
        super().__init__()
        edge = float(squash(torch.tensor(limit)))
        self.register_buffer("points", torch.linspace(-edge, edge, atoms))

    def decode(self, logits: Tensor) -> Tensor:
        """[..., atoms] to [...]."""
        return unsquash((logits.softmax(-1) * self.points).sum(-1))

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """The cross-entropy to a target that is shared between its two nearest atoms. Returns [...]."""
        squashed = squash(target).reshape(-1, 1)
        shares = project(torch.ones_like(squashed), squashed, self.points).view(logits.shape)
        return -(shares * logits.log_softmax(-1)).sum(-1)
