"""A policy and a value on one body, with an optional LSTM between them."""

import math

import torch
from torch import Tensor, nn

from protocol.task import Task
from repertory.networks.bodies import Body, full_precision

ILLEGAL = -1e9  # finite, so that an empty mask gives a uniform policy and no NaN
LOG_SCALE_RANGE = (-3.0, 1.0)
LOG_ROOT_TAU = 0.5 * math.log(math.tau)


class Categorical:
    def __init__(self, logits: Tensor, legal: Tensor | None) -> None:
        self._log = (logits if legal is None else logits.masked_fill(~legal, ILLEGAL)).log_softmax(-1)

    def mode(self) -> Tensor:
        return self._log.argmax(-1)

    def sample(self) -> Tensor:
        return (self._log - torch.empty_like(self._log).exponential_().log()).argmax(-1)

    def log_probability(self, action: Tensor) -> Tensor:
        return self._log.gather(-1, action.long()[..., None]).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self._log.exp() * self._log).sum(-1)


class Gaussian:
    """Independent in each dimension."""

    def __init__(self, outputs: Tensor) -> None:
        self._mean, log_scale = outputs.chunk(2, -1)
        low, high = LOG_SCALE_RANGE
        self._log_scale = low + (high - low) * (log_scale + 1).sigmoid()

    def mode(self) -> Tensor:
        return self._mean

    def sample(self) -> Tensor:
        return self._mean + self._log_scale.exp() * torch.randn_like(self._mean)

    def log_probability(self, action: Tensor) -> Tensor:
        deviation = (action - self._mean) * (-self._log_scale).exp()
        return -(deviation.square() / 2 + self._log_scale + LOG_ROOT_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self._log_scale + LOG_ROOT_TAU + 0.5).sum(-1)


class ActorCritic(nn.Module):
    def __init__(self, task: Task, body: Body, memory: int) -> None:
        super().__init__()
        self.body, self.memory = body, memory
        self.core = nn.LSTMCell(body.features, memory) if memory else None
        # The heads see the body beside the core, so that what needs no memory is learned as fast as without it.
        features = body.features + memory
        self.value = nn.Linear(features, 1)
        # Under two names, so that tasks of the two kinds never share one.
        self.logits = None if task.continuous else _near_zero(nn.Linear(features, task.actions))
        self.gaussian = _near_zero(nn.Linear(features, 2 * task.actions)) if task.continuous else None

    def forward(self, frames: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features, [batch, time, features], and the state after the last step.

        frames: [batch, time, history, *frame]. first: [batch, time], at an episode's start. state: [batch, 2 * memory].
        """
        features = self.body(frames.flatten(0, 1)).unflatten(0, first.shape)
        if self.core is None:
            return features, state
        outputs, (output, cell) = [], state.chunk(2, 1)
        # In float32, as actors run it. The cell state is a running sum, and bfloat16 would drop its small terms.
        with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
            for step, kept in zip(features.float().unbind(1), (~first)[..., None].float().unbind(1), strict=True):
                output, cell = self.core(step, (output * kept, cell * kept))
                outputs.append(output)
        return torch.cat([features, torch.stack(outputs, 1)], -1), torch.cat([output, cell], 1)

    def policy(self, features: Tensor, legal: Tensor | None) -> Categorical | Gaussian:
        if self.logits:
            return Categorical(full_precision(self.logits, features), legal)
        assert self.gaussian
        return Gaussian(full_precision(self.gaussian, features))

    def values(self, features: Tensor) -> Tensor:
        return full_precision(self.value, features).squeeze(-1)


def _near_zero(layer: nn.Linear) -> nn.Linear:
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(0.01)
    return layer
