"""MuZero's categorical representation of values and rewards (Schrittwieser et al., 2020, appendix F)."""

import torch
from torch import Tensor, nn

from repertory.estimators.targets import project

EPSILON = 0.001


def squash(value: Tensor) -> Tensor:
    """The invertible value transform h(x) of Pohlen et al., 2018, which grows like a square root."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + EPSILON * value


def unsquash(squashed: Tensor) -> Tensor:
    """The inverse of `squash`."""
    # The paper's formula subtracts two numbers near 1, which leaves float32 four digits. This equal one does not.
    shifted = squashed.abs() + 1 + EPSILON
    root = 2 * shifted / (1 + (1 + 4 * EPSILON * shifted).sqrt())
    return squashed.sign() * (root * root - 1)


class Support(nn.Module):
    """`atoms` points from -`limit` to `limit`, evenly spaced after `squash`.

    If `rescaled`, as in the paper, probabilities stand for the mean of squashed scalars, which underrates large ones.
    Otherwise they stand for the mean of the scalars themselves (Hafner et al., 2023).
    """

    points: Tensor  # squashed
    from_settings = ("points",)  # buffers that the settings decide, which a warm start must not copy

    def __init__(self, limit: float, atoms: int, rescaled: bool = True) -> None:
        super().__init__()
        self._rescaled = rescaled
        edge = float(squash(torch.tensor(limit)))
        self.register_buffer("points", torch.linspace(-edge, edge, atoms))

    def decode(self, logits: Tensor) -> Tensor:
        """Turn logits, [..., atoms], into the scalars that they stand for, [...]."""
        if self._rescaled:
            return unsquash((logits.softmax(-1) * self.points).sum(-1))
        return (logits.softmax(-1) * unsquash(self.points)).sum(-1)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the cross-entropy, [...], between logits, [..., atoms], and the two-hot encoding of `target`."""
        position = squash(target) if self._rescaled else self._interpolated(target)
        position = position.reshape(-1, 1)
        two_hot = project(torch.ones_like(position), position, self.points).view(logits.shape)
        return -(two_hot * logits.log_softmax(-1)).sum(-1)

    def _interpolated(self, target: Tensor) -> Tensor:
        """`squash`, made linear between each two atoms, so that a two-hot encoding has `target` as its mean."""
        values = unsquash(self.points)
        upper = torch.bucketize(target.contiguous(), values).clamp(1, len(values) - 1)
        share = (target - values[upper - 1]) / (values[upper] - values[upper - 1])
        return self.points[upper - 1].lerp(self.points[upper], share)
