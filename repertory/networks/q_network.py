"""Action values: plain or dueling (Wang et al., 2016), as numbers or distributions (Bellemare et al., 2017)."""

from collections.abc import Callable
from typing import cast

from torch import Tensor, nn

from repertory.networks.bodies import Body, full_precision

MAX_FIRST_LOGIT = 8.0


class QNetwork(nn.Module):
    support: Tensor | None  # [atoms], the values that a categorical network gives probabilities to
    from_settings = ("support",)  # so a warm start does not copy it

    def __init__(
        self,
        body: Body,
        actions: int,
        dueling: bool,
        support: Tensor | None,
        linear: Callable[[int, int], nn.Module],
    ) -> None:
        super().__init__()
        self.body, self.dueling = body, dueling
        self.atoms = 1 if support is None else len(support)
        self.head = linear(body.features, (actions + dueling) * self.atoms)  # the state's value comes last
        self.register_buffer("support", support)
        if support is not None:
            # Start near a value of 0. The middle of the support would take thousands of updates to be forgotten.
            nearness = -(support.abs() / (2 * (support[1] - support[0]))).clamp(max=MAX_FIRST_LOGIT)
            cast(nn.Linear, self.head).bias.data.view(-1, self.atoms).add_(nearness)

    def forward(self, frames: Tensor) -> Tensor:
        """[batch, actions, atoms]: logits, or with one atom the values themselves."""
        outputs: Tensor = full_precision(self.head, self.body(frames)).unflatten(1, (-1, self.atoms))
        if not self.dueling:
            return outputs
        advantages, value = outputs.split_with_sizes([outputs.shape[1] - 1, 1], 1)
        return advantages + (value - advantages.mean(1, keepdim=True))

    def values(self, outputs: Tensor) -> Tensor:
        """[..., atoms] to [...]."""
        return outputs.squeeze(-1) if self.support is None else (outputs.softmax(-1) * self.support).sum(-1)
