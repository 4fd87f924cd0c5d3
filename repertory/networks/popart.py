"""PopArt (van Hasselt et al., 2016)."""

import torch
from torch import Tensor, nn

RETURN_STATISTICS_RATE = 0.05  # of the moving average of the returns' moments, for each update
RETURN_RESOLUTION = 1e-7  # a deviation of returns below this fraction of their mean is rounding error


class PopArt(nn.Linear):
    """A value head that predicts standardised returns, so that the loss does not depend on the rewards' scale.

    Its statistics start at 0, so that every value is 0 until a reward has shown what size returns have.
    """

    mean: Tensor
    variance: Tensor
    total_weight: Tensor  # of the moving averages, which corrects for their start at 0
    advantage_variance: Tensor
    per_task = True

    def __init__(self, features: int) -> None:
        super().__init__(features, 1)
        for name in ("mean", "variance", "total_weight", "advantage_variance"):
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))

    @property
    def std(self) -> Tensor:
        return (self.variance + (RETURN_RESOLUTION * self.mean).square()).sqrt().float()

    @torch.no_grad()
    def update(self, mean: Tensor, variance: Tensor) -> None:
        """Move the statistics towards a batch's, and rescale the layer so that the values that it gives stay."""
        old_mean, old_std, updated = self.mean.clone(), self.std, self.total_weight > 0
        self.total_weight += RETURN_STATISTICS_RATE * (1 - self.total_weight)
        share = RETURN_STATISTICS_RATE / self.total_weight
        self.variance.copy_(self.variance.lerp(variance, share) + share * (1 - share) * (mean - old_mean).square())
        self.mean.lerp_(mean, share)
        # An untrained head has no values worth keeping, and rescaling would tie it to the rewards' units.
        trained = updated & (old_std > 0) & (self.std > 0)
        self.weight.copy_(torch.where(trained, self.weight * (old_std / self.std), self.weight))
        self.bias.copy_(torch.where(trained, (self.bias * old_std + (old_mean - self.mean)) / self.std, self.bias))

    def track_advantages(self, variance: Tensor) -> None:
        """Move `advantage_variance` towards a batch's. Call it after `update`.

        Scaling each batch by its own deviation would shrink just those that hold a rare large reward.
        """
        moved = self.advantage_variance.lerp(variance, RETURN_STATISTICS_RATE / self.total_weight)
        self.advantage_variance.copy_(moved.where(self.advantage_variance > 0, variance))
