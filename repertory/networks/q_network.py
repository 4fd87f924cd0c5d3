"""DQN's network, with optional dueling (Wang et al., 2016) and categorical (Bellemare et al., 2017) heads."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from protocol.interfaces.inputs import Input
from protocol.interfaces.task import Task
from repertory.networks.bodies import Body, full_precision
from repertory.networks.heads import PerAction
from repertory.networks.lstm import chrono_lstm, unroll_lstm
from repertory.networks.normalizers import ObservationNormalizer, RewardNormalizer
from repertory.networks.support import unsquash

MAX_INITIAL_PENALTY = 8.0  # how far an atom's initial logit may lie below that of an atom at 0


class QNetwork(nn.Module):
    """A body and one linear head. With a `support` it predicts a distribution of returns for each action.

    A `rescaled` head predicts `squash` of the Q-values. With `lstm_units` the head also sees an LSTM core, and the
    network is run by `unroll`.
    """

    support: Tensor | None  # [atoms], what a categorical head gives probabilities to: returns, rescaled or not
    from_settings = ("support",)  # buffers that the settings decide, which a warm start must not copy

    def __init__(
        self,
        body: Body,
        task: Task,
        dueling: bool,
        support: Tensor | None,
        linear: Callable[[int, int], nn.Module],
        normalizer: ObservationNormalizer,
        rewards: RewardNormalizer,
        rescaled: bool = False,
        lstm_units: int = 0,
    ) -> None:
        super().__init__()
        self.normalizer = normalizer
        self.rewards = rewards
        self.body = body
        self.core = chrono_lstm(body.common + task.actions, lstm_units) if lstm_units else None
        self.dueling = dueling
        self.rescaled = rescaled
        self.atoms = 1 if support is None else len(support)
        # With `dueling`, the state's value follows the advantages.
        if body.per_action:
            self.head: nn.Module = PerAction(task, body, body.common + lstm_units, self.atoms, dueling, True, linear)
        else:
            self.head = linear(body.features + lstm_units, (task.actions + dueling) * self.atoms)
        self.register_buffer("support", support)
        if support is not None:
            # Start near a value of 0. A start at the middle of the support takes thousands of updates to unlearn.
            initial_logits = -(support.abs() / (2 * (support[1] - support[0]))).clamp(max=MAX_INITIAL_PENALTY)
            cast(nn.Linear, self.head).bias.data.view(-1, self.atoms).add_(initial_logits)

    def forward(self, frames: Input) -> Tensor:
        """Return [batch, actions, atoms]: logits over the support, or without one the Q-values, with atoms = 1."""
        return self._outputs(self.body(self.normalizer(frames)))

    def unroll(self, frames: Input, previous_action: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """As `forward`, for sequences. Returns [batch, time, actions, atoms], and the LSTM's state after the last step.

        frames: [batch, time, history, *frame]. previous_action: [batch, time, actions], one-hot. first and state are
        as in `unroll_lstm`. An episode's first step has no previous action.
        """
        features = self.body(self.normalizer(frames.flatten(0, 1))).unflatten(0, first.shape)
        if self.core is not None:
            common, of_actions = features[..., : self.body.common], features[..., self.body.common :]
            inputs = torch.cat([common, previous_action * ~first[..., None]], -1)
            memory, state = unroll_lstm(self.core, inputs, first, state)
            features = torch.cat([common, memory, of_actions], -1)
        return torch.unflatten(self._outputs(features.flatten(0, 1)), 0, first.shape), state

    def _outputs(self, features: Tensor) -> Tensor:
        outputs: Tensor = full_precision(self.head, features).unflatten(1, (-1, self.atoms))
        if not self.dueling:
            return outputs
        advantages, value = outputs.split_with_sizes([outputs.shape[1] - 1, 1], 1)
        return advantages + (value - advantages.mean(1, keepdim=True))

    def values(self, outputs: Tensor) -> Tensor:
        """Reduce outputs of `forward`, [..., atoms], to expected Q-values, [...]."""
        means = outputs.squeeze(-1) if self.support is None else (outputs.softmax(-1) * self.support).sum(-1)
        return unsquash(means) if self.rescaled else means
