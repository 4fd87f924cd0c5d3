"""IMPALA's network: a policy and a value on one body, with an optional LSTM core."""

import torch
from torch import Tensor, nn

from protocol.task import Task
from repertory.networks.bodies import Body, full_precision
from repertory.networks.distributions import ActionDistribution
from repertory.networks.heads import distribution_of, policy_layers
from repertory.networks.inputs import Input
from repertory.networks.lstm import unroll_lstm
from repertory.networks.normalizers import ObservationNormalizer, RewardNormalizer


class ActorCritic(nn.Module):
    """`forward` gives features, which the heads `policy` and `values` take. With `lstm_units` 0 there is no core."""

    def __init__(
        self, task: Task, body: Body, lstm_units: int, normalizer: ObservationNormalizer, rewards: RewardNormalizer
    ) -> None:
        super().__init__()
        self.normalizer = normalizer
        self.rewards = rewards
        self._choices = task.choices
        self.body = body
        self.lstm_units = lstm_units
        self.core = nn.LSTMCell(body.features, lstm_units) if lstm_units else None
        # The heads see the body's output beside the core's, so that what needs no memory is learned as fast as without.
        features = body.features + lstm_units
        self.value = nn.Linear(features, 1)
        # Tasks share layers by name. Two names keep a discrete task and a continuous one from sharing a policy head.
        self.logits, self.gaussian = policy_layers(task, features)

    def forward(self, frames: Input, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features, [batch, time, features], and the LSTM's state after the last step.

        frames: [batch, time, history, *frame]. first: [batch, time], True at an episode's start, where the state is
        reset. state: [batch, 2 * lstm_units], the LSTM's output and then its cell.
        """
        features = self.body(self.normalizer(frames.flatten(0, 1))).unflatten(0, first.shape)
        if self.core is None:
            return features, state
        outputs, state = unroll_lstm(self.core, features, first, state)
        return torch.cat([features, outputs], -1), state

    def policy(self, features: Tensor, legal: Tensor | None) -> ActionDistribution:
        return distribution_of(features, legal, self._choices, self.logits, self.gaussian)

    def values(self, features: Tensor) -> Tensor:
        return full_precision(self.value, features).squeeze(-1)
