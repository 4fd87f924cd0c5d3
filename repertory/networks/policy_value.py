"""From a position to logits and a value: a residual MLP, or a ResNet for a board.

There is no normalisation. Each block starts as the identity, which trains as well at these depths and costs less.
"""

import math

import torch
from torch import Tensor, nn

from protocol.tables import Field
from repertory.networks.bodies import full_precision

HEAD_CHANNELS, HEAD_WIDTH = 8, 128


class Block(nn.Module):
    def __init__(self, first: nn.Conv2d | nn.Linear, second: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.first, self.second = first, second
        for parameter in second.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.second(self.first(features).relu_()) + features
        return result.relu_()


class PolicyValue(nn.Module):
    """[batch, *frame] to logits, [batch, actions], and values in [-1, 1], [batch]."""

    blocks: nn.Sequential
    head: nn.Linear

    def hidden_weights(self) -> list[Tensor]:
        return [parameter for parameter in self.blocks.parameters() if parameter.ndim > 1]

    def _read_out(self, features: Tensor) -> tuple[Tensor, Tensor]:
        outputs = full_precision(self.head, features)
        return outputs[:, 1:], outputs[:, 0].tanh()


class ResidualMLP(PolicyValue):
    def __init__(self, frame: Field, actions: int, blocks: int, width: int) -> None:
        super().__init__()
        self._counts = frame.dtype != "bool"
        self.stem = nn.Linear(math.prod(frame.shape), width)
        self.blocks = nn.Sequential(*(Block(nn.Linear(width, width), nn.Linear(width, width)) for _ in range(blocks)))
        self.head = nn.Linear(width, 1 + actions)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        features = frames.flatten(1).float()
        if self._counts:  # games show flags beside stone counts and move numbers, unscaled
            features = features.sign() * features.abs().log1p()
        return self._read_out(self.blocks(self.stem(features).relu_()))


class ResNet(PolicyValue):
    def __init__(self, frame: Field, actions: int, blocks: int, width: int) -> None:
        super().__init__()
        rows, columns, planes = frame.shape

        def convolution(inputs: int) -> nn.Conv2d:
            return nn.Conv2d(inputs, width, 3, padding=1)

        self.stem = convolution(planes)
        self.blocks = nn.Sequential(*(Block(convolution(width), convolution(width)) for _ in range(blocks)))
        self.squeeze = nn.Conv2d(width, HEAD_CHANNELS, 1)
        self.dense = nn.Linear(HEAD_CHANNELS * rows * columns, HEAD_WIDTH)
        self.head = nn.Linear(HEAD_WIDTH, 1 + actions)
        # Most games number their moves cell by cell. A convolution then learns each kind of move once for all cells.
        per_cell = actions // (rows * columns)
        self.local = nn.Conv2d(width, per_cell, 1) if per_cell else None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def hidden_weights(self) -> list[Tensor]:
        return [*super().hidden_weights(), self.dense.weight]

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        features = self.blocks(self.stem(frames.float().permute(0, 3, 1, 2)).relu_())
        logits, value = self._read_out(self.dense(_by_cell(self.squeeze(features).relu_())).relu_())
        if self.local is None:
            return logits, value
        local = _by_cell(self.local(features)).float()
        return torch.cat([logits[:, : local.shape[1]] + local, logits[:, local.shape[1] :]], 1), value


def _by_cell(planes: Tensor) -> Tensor:
    return planes.permute(0, 2, 3, 1).flatten(1)
