"""AlphaZero's networks, from a position to policy logits and a value: a residual MLP, or a ResNet for a board."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from protocol.tables import Field
from repertory.networks.bodies import ResidualBody, full_precision

HEAD_CHANNELS = 8  # of the 1x1 convolution between a ResNet and its head
HEAD_WIDTH = 128  # of the dense layer after that convolution


class PolicyValue(ResidualBody):
    """Maps positions, [batch, *frame], to policy logits, [batch, actions], and values in [-1, 1], [batch]."""

    head: nn.Linear
    final: nn.Conv2d | None  # maps features to logits of the game's final position. Only training uses it

    def __init__(self, frame: Field, kind: str, blocks: int, width: int) -> None:
        super().__init__(frame, history=1, scale=1.0, kind=kind, width=width, blocks=blocks)
        self.final = None

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        return self.judge(self.encode(frames[:, None]))

    def judge(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The policy logits and the values, from the output of `encode`."""
        outputs = full_precision(self.head, features)
        return outputs[:, 1:], outputs[:, 0].tanh()

    def hidden_weights(self) -> list[Tensor]:
        """The weight matrices that Muon may train."""
        return [parameter for parameter in self.blocks.parameters() if parameter.ndim > 1]


class ResidualMLP(PolicyValue):
    """Dense residual blocks, on the flattened position or, if `kind` is a `module:Name`, on that module's features."""

    def __init__(self, frame: Field, actions: int, blocks: int, width: int, kind: str = "mlp") -> None:
        super().__init__(frame, kind, blocks, width)
        self.head = nn.Linear(width, 1 + actions)


class ResNet(PolicyValue):
    """Convolutional residual blocks, on a board of [rows, columns, planes]."""

    def __init__(self, frame: Field, actions: int, blocks: int, width: int, predicts_final: bool = False) -> None:
        super().__init__(frame, "resnet", blocks, width)
        cells = frame.shape[0] * frame.shape[1]
        self.squeeze = nn.Conv2d(width, HEAD_CHANNELS, 1)
        self.dense = nn.Linear(HEAD_CHANNELS * cells, HEAD_WIDTH)
        self.head = nn.Linear(HEAD_WIDTH, 1 + actions)
        # Most games number their moves cell by cell. A convolution then learns each kind of move once for all cells.
        moves_per_cell = actions // cells
        self.local = nn.Conv2d(width, moves_per_cell, 1) if moves_per_cell else None
        if predicts_final:
            self.final = nn.Conv2d(width, frame.shape[2], 1)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def hidden_weights(self) -> list[Tensor]:
        return [*super().hidden_weights(), self.dense.weight]

    def judge(self, features: Tensor) -> tuple[Tensor, Tensor]:
        squeezed = _flatten_by_cell(self.squeeze(features).relu_())
        logits, value = super().judge(self.dense(squeezed).relu_())
        if self.local is None:
            return logits, value
        cell_logits = _flatten_by_cell(self.local(features)).float()
        cell_moves = cell_logits.shape[1]  # any further moves, such as a pass, belong to no cell
        return torch.cat([logits[:, :cell_moves] + cell_logits, logits[:, cell_moves:]], 1), value


def planes_loss(logits: Tensor, planes: Tensor) -> Tensor:
    """The cross-entropy to boolean boards, [..., rows, columns, planes]: a sum over planes, and a mean over cells."""
    losses = functional.binary_cross_entropy_with_logits(logits.float(), planes.float(), reduction="none")
    return losses.sum(-1).mean((-2, -1))


def _flatten_by_cell(planes: Tensor) -> Tensor:
    """[batch, channels, rows, columns] to [batch, rows * columns * channels], with each cell's channels together."""
    return planes.permute(0, 2, 3, 1).flatten(1)
