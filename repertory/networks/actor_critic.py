"""What PPO and IMPALA share: a body with an optional LSTM core, and the policy that acts by its heads."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from protocol.interfaces.inputs import Input
from protocol.interfaces.task import Task
from protocol.interfaces.tensor_policy import Noise, Output, TensorPolicy
from protocol.settings import Schedule
from repertory.networks.bodies import NormalizedBodySettings, leading
from repertory.networks.distributions import ActionDistribution, Categorical
from repertory.networks.lstm import chrono_lstm, unroll_lstm


class ActorCritic(nn.Module):
    """`forward` gives features, for the heads that a subclass adds. With `lstm_units` 0 there is no core.

    With `long_memory` the core starts able to keep a cue for many steps, and is a little slower to use the last few.
    """

    def __init__(self, task: Task, settings: NormalizedBodySettings, lstm_units: int, long_memory: bool = True) -> None:
        super().__init__()
        self.normalizer = settings.observation_normalizer(task)
        self.body = settings.body_for(task)
        self.lstm_units = lstm_units
        core = chrono_lstm if long_memory else nn.LSTMCell
        self.core = core(self.body.common, lstm_units) if lstm_units else None
        # The heads see the body's output beside the core's, so that what needs no memory is learned as fast as without.
        self.features = self.body.features + lstm_units
        self.common = self.body.common + lstm_units  # the first of the features, which belong to no single action
        self.is_privileged = task.has_privileged  # so that a policy's own inputs give no value

    def forward(self, observation: Input, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features, [batch, time, features], and the LSTM's state after the last step.

        observation: normalised, [batch, time, history, *frame]. first: [batch, time], True at an episode's start.
        state: [batch, 2 * lstm_units], the LSTM's output and then its cell.
        """
        features = self.body(observation.flatten(0, 1)).unflatten(0, first.shape)
        if self.core is None:
            return features, state
        common = leading(features, self.body.common)
        outputs, state = unroll_lstm(self.core, common, first, state)
        of_actions = [features[..., self.body.common :]] if self.body.per_action else []
        return torch.cat([common, outputs, *of_actions], -1), state

    def distribution(self, features: Tensor, legal: Tensor | None) -> ActionDistribution:
        """The policy."""
        raise NotImplementedError

    def expected_return(self, observation: Input, features: Tensor) -> Tensor:
        """The value in the environment's units, [batch], of one step's normalised observation and its features."""
        raise NotImplementedError


class ActorCriticPolicy(TensorPolicy):
    """Samples actions while collecting, and takes the most likely one in evaluation."""

    def __init__(self, network: ActorCritic, held_steps: Schedule | None = None) -> None:
        super().__init__()
        self.held_steps = held_steps
        self.network = network
        self.state_size = 2 * network.lstm_units
        self.exported = {} if network.is_privileged else {"value": "The expected return."}

    def forward(self, observation: Input, legal: Tensor | None, state: Tensor, noise: Noise | None) -> Output:
        network = self.network
        observation = network.normalizer(observation)
        if network.lstm_units:
            sequence, state = network(observation[:, None], torch.zeros_like(state[:, :1]).bool(), state)
            features = sequence[:, 0]
        else:
            features = network.body(observation)
        distribution = network.distribution(features, legal)
        estimates: dict[str, Callable[[], Tensor | None]] = {"probabilities": distribution.probabilities}
        if not network.is_privileged:
            estimates["value"] = lambda: network.expected_return(observation, features)
        if noise is None:
            return Output(distribution.mode(), state, estimates=estimates)
        action = distribution.sample() if isinstance(distribution, Categorical) else distribution.sample(noise.held)
        return Output(action, state, {"log_probability": distribution.log_probability(action)}, estimates)


def episode_starts(last: Tensor) -> Tensor:
    """[batch, time]: True at each row of an unroll that follows an episode's `last` row."""
    return torch.cat([torch.zeros_like(last[:, :1]), last[:, :-1]], 1)
