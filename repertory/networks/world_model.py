"""MuZero's representation, dynamics and prediction networks.

A hidden state is a vector, [width]. With the `resnet` body it is a stack of planes, [width, rows, columns].
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from protocol.interfaces.inputs import Input, input_of
from protocol.interfaces.task import Task
from repertory.networks.bodies import ResidualBody, full_precision, is_user_body, layer_into, residual_blocks
from repertory.networks.encoders import Encoder, PartsEncoder, Shape, UserEncoder, shown_parts
from repertory.networks.normalizers import ObservationNormalizer, RewardNormalizer, normalized_task
from repertory.networks.policy_value import HEAD_CHANNELS, HEAD_WIDTH
from repertory.networks.support import Support

# The size of an action's embedding, beside a vector state and beside a state of planes.
ACTION_UNITS = 32
ACTION_PLANES = 4


def _head(shape: Shape, hidden: int, outputs: int) -> nn.Sequential:
    """A head on hidden states of `shape`, with a dense layer of `hidden` units unless that is 0.

    Its outputs start at 0, so that random initial weights do not mislead the first searches.
    """
    layers: list[nn.Module] = []
    features = shape[0]
    if len(shape) == 3:
        layers += [nn.Conv2d(shape[0], HEAD_CHANNELS, 1), nn.ReLU(), nn.Flatten()]
        features = HEAD_CHANNELS * shape[1] * shape[2]
    if hidden:
        layers += [nn.Linear(features, hidden), nn.ReLU()]
        features = hidden
    output_layer = nn.Linear(features, outputs)
    for parameter in output_layer.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(*layers, output_layer)


def _outputs(head: nn.Sequential, features: Tensor) -> Tensor:
    """Run a head, in full precision. On planes that is slow, so there only its last layer is."""
    if features.ndim == 2:
        return full_precision(head, features)
    *hidden_layers, output_layer = head
    for layer in hidden_layers:
        features = layer(features)
    return full_precision(output_layer, features)


def _normalized(state: Tensor, shape: Shape) -> Tensor:
    """Layer-normalise hidden states. Planes keep their channels innermost in memory, where convolutions want them."""
    if len(shape) == 1:
        return functional.layer_norm(state, shape)
    return functional.layer_norm(state.permute(0, 2, 3, 1), (*shape[1:], shape[0])).permute(0, 3, 1, 2)


def as_one_batch(states: Sequence[Tensor]) -> Tensor:
    """Join the hidden states of several steps as [batch * steps, *hidden], and keep the channels innermost."""
    return torch.stack([state.movedim(1, -1) for state in states], 1).flatten(0, 1).movedim(-1, 1)


class Representation(ResidualBody):
    """Maps observations, [batch, history, *frame], to layer-normalised hidden states."""

    def __init__(self, task: Task, body: str, width: int, blocks: int, normalize: bool) -> None:
        seen = normalized_task(task, normalize)
        encoder: Encoder | None = None
        if is_user_body(body):
            encoder = UserEncoder(shown_parts(seen), seen.history, body, seen.actions)
        elif task.parts:
            encoder = PartsEncoder(seen, squash=True)
        super().__init__(seen.frame, seen.history, seen.scale, body, width, blocks, encoder)
        self.normalizer = ObservationNormalizer(task, normalize)

    def forward(self, frames: Input) -> Tensor:
        return _normalized(self.encode(self.normalizer(frames)), self.shape)


class Dynamics(nn.Module):
    """Maps hidden states and actions to the next hidden states, from which `head` predicts the reward and the mover."""

    def __init__(self, shape: Shape, actions: int, blocks: int, outputs: int) -> None:
        super().__init__()
        self._shape = shape
        self._action_shape = (ACTION_UNITS,) if len(shape) == 1 else (ACTION_PLANES, *shape[1:])
        self.action = nn.Embedding(actions, math.prod(self._action_shape))
        # `first` and `second` are the first residual block, which also takes the action.
        self.first = layer_into(shape, shape[0] + self._action_shape[0])
        self.second = layer_into(shape, shape[0])
        self.blocks = residual_blocks(shape, blocks - 1)
        self.head = _head(shape, 0, outputs)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        parts = state, self.action(action).view(-1, *self._action_shape)
        last = len(self._shape)  # the ONNX exporter takes no negative axis here
        state_and_action = torch.cat([part.movedim(1, last) for part in parts], last).movedim(last, 1)
        next_state = state + self.second(self.first(state_and_action).relu_())
        return _normalized(self.blocks(next_state), self._shape)


class WorldModel(nn.Module):
    """The three networks. The search calls `initial` and `recurrent`; the loss takes logits from the other methods."""

    def __init__(
        self,
        task: Task,
        body: str,
        width: int,
        blocks: int,
        support: Support,
        normalize_observations: bool,
        rewards: RewardNormalizer,
        reconstructs: bool = False,
    ) -> None:
        super().__init__()
        self.rewards = rewards
        self._frame_names = list(task.frames)
        self.support = support
        self.two_players = bool(task.game and task.game.players == 2)
        self._actions = task.actions
        atoms = len(support.points)
        self.representation = Representation(task, body, width, blocks, normalize_observations)
        shape = self.representation.shape
        self.dynamics = Dynamics(shape, task.actions, blocks, atoms + 1)
        self.prediction = _head(shape, HEAD_WIDTH if body == "resnet" else width, task.actions + atoms)
        self._frame_shape = task.frame.shape
        # From a vector it gives the whole observation, and from planes each cell's part of it.
        decoded = math.prod(task.frame.shape) if len(shape) == 1 else task.frame.shape[2]
        self.decoder = nn.Linear(shape[0], decoded) if reconstructs else None

    def hidden_weights(self) -> list[Tensor]:
        """The weight matrices that Muon may train. Checkpoints store their momentum in this order."""
        representation, dynamics = self.representation, self.dynamics
        prediction_hidden_layer = self.prediction[-3]
        parts = [representation.blocks, dynamics.first, dynamics.second, dynamics.blocks, prediction_hidden_layer]
        if representation.convolutions or representation.own:  # behind an encoder, the stem is a hidden layer too
            parts.append(representation.stem)
        return [parameter for part in parts for parameter in part.parameters() if parameter.ndim > 1]

    def predict(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the policy's logits, [batch, actions], and the value's logits, [batch, atoms]."""
        outputs = _outputs(self.prediction, state)
        return outputs[:, : self._actions], outputs[:, self._actions :]

    def transition(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits for the move into `state`: its reward, [batch, atoms], and a change of mover, [batch]."""
        outputs = _outputs(self.dynamics.head, state)
        return outputs[:, 1:], outputs[:, 0]

    def reconstruct(self, state: Tensor) -> Tensor:
        """Return logits for the observation that `state` stands for, [batch, *frame]. Only training uses them."""
        assert self.decoder
        logits: Tensor = self.decoder(state.movedim(1, -1))
        return logits.view(-1, *self._frame_shape)

    def initial(self, *frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Initial inference: the hidden state, the policy's logits and the value of each observation.

        `frames` has a tensor for each of `Task.frames`.
        """
        state = self.representation(input_of(dict(zip(self._frame_names, frames, strict=True))))
        policy_logits, value_logits = self.predict(state)
        return state, policy_logits, self.support.decode(value_logits)

    def recurrent(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Recurrent inference: the next hidden state, its policy's logits, its value, the reward, and the sign.

        The sign is an expectation: -1 if the other player surely moves next, and 1 if the same player surely does.
        """
        state = self.dynamics(state, action)
        policy_logits, value_logits = self.predict(state)
        reward_logits, mover_logit = self.transition(state)
        sign = 1 - 2 * mover_logit.sigmoid() if self.two_players else torch.ones_like(mover_logit)
        return state, policy_logits, self.support.decode(value_logits), self.support.decode(reward_logits), sign
