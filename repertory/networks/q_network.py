"""DQN's network, with optional dueling (Wang et al., 2016) and categorical (Bellemare et al., 2017) heads."""

from collections.abc import Callable
from typing import cast

from torch import Tensor, nn

from repertory.networks.bodies import Body, full_precision
from repertory.networks.inputs import Input
from repertory.networks.normalizers import ObservationNormalizer, RewardNormalizer

MAX_INITIAL_PENALTY = 8.0  # how far an atom's initial logit may lie below that of an atom at 0


class QNetwork(nn.Module):
    """A body and one linear head. With a `support` it predicts a distribution of returns for each action."""

    support: Tensor | None  # [atoms], the returns that a categorical head gives probabilities to
    from_settings = ("support",)  # buffers that the settings decide, which a warm start must not copy

    def __init__(
        self,
        body: Body,
        actions: int,
        dueling: bool,
        support: Tensor | None,
        linear: Callable[[int, int], nn.Module],
        normalizer: ObservationNormalizer,
        rewards: RewardNormalizer,
    ) -> None:
        super().__init__()
        self.normalizer = normalizer
        self.rewards = rewards
        self.body = body
        self.dueling = dueling
        self.atoms = 1 if support is None else len(support)
        outputs = actions + 1 if dueling else actions  # the state's value follows the advantages
        self.head = linear(body.features, outputs * self.atoms)
        self.register_buffer("support", support)
        if support is not None:
            # Start near a value of 0. A start at the middle of the support takes thousands of updates to unlearn.
            initial_logits = -(support.abs() / (2 * (support[1] - support[0]))).clamp(max=MAX_INITIAL_PENALTY)
            cast(nn.Linear, self.head).bias.data.view(-1, self.atoms).add_(initial_logits)

    def forward(self, frames: Input) -> Tensor:
        """Return [batch, actions, atoms]: logits over the support, or without one the Q-values, with atoms = 1."""
        outputs: Tensor = full_precision(self.head, self.body(self.normalizer(frames))).unflatten(1, (-1, self.atoms))
        if not self.dueling:
            return outputs
        advantages, value = outputs.split_with_sizes([outputs.shape[1] - 1, 1], 1)
        return advantages + (value - advantages.mean(1, keepdim=True))

    def values(self, outputs: Tensor) -> Tensor:
        """Reduce outputs of `forward`, [..., atoms], to expected Q-values, [...]."""
        if self.support is None:
            return outputs.squeeze(-1)
        return (outputs.softmax(-1) * self.support).sum(-1)
