"""MuZero's representation, dynamics and prediction networks.

A hidden state is a vector, [width], or with the `resnet` body planes, [width, rows, columns].
"""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from protocol.task import Task
from repertory.networks.bodies import Convolutions, full_precision
from repertory.networks.policy_value import HEAD_CHANNELS, HEAD_WIDTH, Block
from repertory.networks.support import Support

Shape = tuple[int, ...]
ACTION_UNITS, ACTION_PLANES = 32, 4  # of the learned code that tells the dynamics an action


def _layer(shape: Shape, inputs: int) -> nn.Linear | nn.Conv2d:
    return nn.Linear(inputs, shape[0]) if len(shape) == 1 else nn.Conv2d(inputs, shape[0], 3, padding=1)


def _blocks(shape: Shape, count: int) -> nn.Sequential:
    return nn.Sequential(*(Block(_layer(shape, shape[0]), _layer(shape, shape[0])) for _ in range(count)))


def _head(shape: Shape, hidden: int, outputs: int) -> nn.Sequential:
    """It starts at 0, so that an untrained search is misled by nothing."""
    layers: list[nn.Module] = []
    features = shape[0]
    if len(shape) == 3:
        layers += [nn.Conv2d(shape[0], HEAD_CHANNELS, 1), nn.ReLU(), nn.Flatten()]
        features = HEAD_CHANNELS * shape[1] * shape[2]
    if hidden:
        layers += [nn.Linear(features, hidden), nn.ReLU()]
    last = nn.Linear(hidden or features, outputs)
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(*layers, last)


class Representation(nn.Module):
    """[batch, history, *frame] to hidden states."""

    def __init__(self, task: Task, body: Literal["mlp", "conv", "resnet"], width: int, blocks: int) -> None:
        super().__init__()
        self.shape: Shape = (width, *task.frame.shape[:2]) if body == "resnet" else (width,)
        self._scale = task.scale
        self.convolutions = Convolutions(task, ()) if body == "conv" else None
        inputs = task.history * (task.frame.shape[2] if body == "resnet" else math.prod(task.frame.shape))
        self.stem = _layer(self.shape, self.convolutions.features if self.convolutions else inputs)
        self.blocks = _blocks(self.shape, blocks)

    def forward(self, frames: Tensor) -> Tensor:
        if self.convolutions:
            features = self.convolutions(frames).relu_()
        elif len(self.shape) == 3:
            features = self._scale * frames.permute(0, 2, 3, 1, 4).flatten(3).permute(0, 3, 1, 2).float()
        else:
            features = frames.flatten(1).float()
            if frames.dtype != torch.bool:  # of any scale
                features = features.sign() * features.abs().log1p()
        return functional.layer_norm(self.blocks(self.stem(features).relu_()), self.shape)


class Dynamics(nn.Module):
    """Hidden states and actions to the next hidden states. `head` reads the reward and the mover off those."""

    def __init__(self, shape: Shape, actions: int, blocks: int, outputs: int) -> None:
        super().__init__()
        self._shape, self._code = shape, (ACTION_UNITS,) if len(shape) == 1 else (ACTION_PLANES, *shape[1:])
        self.action = nn.Embedding(actions, math.prod(self._code))
        self.first, self.second = _layer(shape, shape[0] + self._code[0]), _layer(shape, shape[0])
        self.blocks = _blocks(shape, blocks - 1)
        self.head = _head(shape, 0, outputs)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        joined = torch.cat([state, self.action(action).view(-1, *self._code)], 1)
        return functional.layer_norm(self.blocks(state + self.second(self.first(joined).relu_())), self._shape)


class WorldModel(nn.Module):
    def __init__(
        self, task: Task, body: Literal["mlp", "conv", "resnet"], width: int, blocks: int, support: Support
    ) -> None:
        super().__init__()
        self.support, self.two_players = support, bool(task.game and task.game.players == 2)
        self._actions, atoms = task.actions, len(support.points)
        self.representation = Representation(task, body, width, blocks)
        shape = self.representation.shape
        self.dynamics = Dynamics(shape, task.actions, blocks, atoms + 1)
        self.prediction = _head(shape, HEAD_WIDTH if body == "resnet" else width, task.actions + atoms)

    def hidden_weights(self) -> list[Tensor]:
        dynamics, stem = self.dynamics, [self.representation.stem] if self.representation.convolutions else []
        parts = [
            self.representation.blocks,
            dynamics.first,
            dynamics.second,
            dynamics.blocks,
            self.prediction[-3],
            *stem,
        ]
        return [parameter for part in parts for parameter in part.parameters() if parameter.ndim > 1]

    def predict(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of the policy, [batch, actions], and of the value, [batch, atoms]."""
        outputs = full_precision(self.prediction, state)
        return outputs[:, : self._actions], outputs[:, self._actions :]

    def transition(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Of the move that led to `state`: logits of its reward, [batch, atoms], and that the mover changed."""
        outputs = full_precision(self.dynamics.head, state)
        return outputs[:, 1:], outputs[:, 0]

    def initial(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        state = self.representation(frames)
        logits, value = self.predict(state)
        return state, logits, self.support.decode(value)

    def recurrent(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """As `initial`, then the reward, and the expected sign: -1 if the mover changes for sure, 1 if it stays."""
        state = self.dynamics(state, action)
        (logits, value), (reward, changes) = self.predict(state), self.transition(state)
        sign = 1 - 2 * changes.sigmoid() if self.two_players else torch.ones_like(changes)
        return state, logits, self.support.decode(value), self.support.decode(reward), sign
