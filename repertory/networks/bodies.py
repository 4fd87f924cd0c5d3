"""Bodies: the part of a network that turns stacked frames, [batch, history, *frame], into features for its heads.

Every body starts with an encoder: the user's module, convolutions, or plain flattening. `Body` follows it with dense
layers, for DQN and IMPALA. `ResidualBody` follows it with residual blocks, for AlphaZero and MuZero.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.errors import InputError
from protocol.settings import Section
from protocol.tables import Field
from protocol.task import Task
from repertory._launch.plugins import find_class
from repertory.networks.optimizers import MuonDecay, MuonScale, optimizers_for

Shape = tuple[int, ...]
Convolution = tuple[int, int, int]  # channels, kernel, stride
Size = Annotated[int, Meta(ge=1, le=65_536)]
SMALL_IMAGE_LAYERS = ((16, 3, 1),)  # Young and Tian, 2019
LARGE_IMAGE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al., 2015
LARGE_SIDE = 36  # the shortest side that the large image's layers fit


def full_precision(head: nn.Module, features: Tensor) -> Tensor:
    """Run `head` in float32, even under autocast: bfloat16's two or three digits cannot tell close values apart."""
    with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
        outputs: Tensor = head(features.float())
    return outputs


def history_as_channels(frames: Tensor) -> Tensor:
    """[batch, history, height, width, channels] to [batch, height, width, history * channels]."""
    return frames.permute(0, 2, 3, 1, 4).flatten(3)


def is_user_body(body: str) -> bool:
    """Whether a `body` setting is the `module:Name` of a user's class, and not the name of a built-in body."""
    return ":" in body


def check_body(body: str, built_in: Sequence[str]) -> None:
    if body not in built_in and not is_user_body(body):
        choices = ", ".join(map(repr, built_in))
        raise InputError(f"unknown body {body!r} in [algorithm]. Use {choices}, or module:Name for your own network")


class Convolutions(nn.Module):
    """Image encoder: [batch, history, height, width, channels] to [batch, features], before the last ReLU.

    Without `layers`, they are chosen by the image's size. Channels stay last in memory.
    """

    def __init__(self, shape: Shape, scale: float, layers: Sequence[Convolution] = ()) -> None:
        super().__init__()
        history, height, width, channels = shape
        channels *= history
        if not layers:
            layers = LARGE_IMAGE_LAYERS if min(height, width) >= LARGE_SIDE else SMALL_IMAGE_LAYERS
        self.scale = scale
        self.layers = nn.ModuleList()
        for outputs, kernel, stride in layers:
            if kernel > min(height, width):
                raise InputError(
                    f"algorithm.convolutions: a kernel of {kernel} does not fit its {height}x{width} input"
                )
            self.layers.append(nn.Conv2d(channels, outputs, kernel, stride))
            channels = outputs
            height = (height - kernel) // stride + 1
            width = (width - kernel) // stride + 1
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.features = channels * height * width

    def forward(self, frames: Tensor) -> Tensor:
        if frames.dtype == torch.bool and not torch.onnx.is_in_onnx_export():
            frames = frames.view(torch.uint8)  # uint8 converts to float several times faster than bool
        device = frames.device.type
        autocast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
        images = history_as_channels(frames).to(torch.get_autocast_dtype(device) if autocast else torch.float32)
        if self.scale != 1:
            images = images * self.scale
        images = images.permute(0, 3, 1, 2)
        for index, layer in enumerate(self.layers):
            if index > 0:
                images = images.relu_()
            images = layer(images)
        return images.permute(0, 2, 3, 1).flatten(1)


class UserEncoder(nn.Module):
    """The user's `module:Name`, built from `shape`, (history, *frame), and given frames as scaled floats."""

    def __init__(self, shape: Shape, scale: float, path: str) -> None:
        super().__init__()
        self.scale = scale
        self.own = find_class(path, nn.Module, "network")(shape)
        # A trial call finds the output's size. Evaluation mode keeps it out of any running statistics.
        with torch.no_grad():
            features = self.own.eval()(torch.zeros(2, *shape))
        self.own.train()
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            raise InputError(f"network {path!r} must give one tensor of [batch, features]")
        self.features = features.shape[1]

    def forward(self, frames: Tensor) -> Tensor:
        features: Tensor = self.own(self.scale * frames.float())
        return features


class Body(nn.Sequential):
    """An encoder, then dense layers of the widths `hidden`. Gives [batch, features].

    The encoder is the user's class `own` if one is named, convolutions for images, and otherwise flattening.
    """

    def __init__(
        self,
        task: Task,
        convolutions: Sequence[Convolution],
        hidden: Sequence[int],
        layer_norm: bool,
        linear: Callable[[int, int], nn.Module] = nn.Linear,
        own: str = "",
    ) -> None:
        super().__init__()
        shape = (task.history, *task.frame.shape)
        if own:
            user_encoder = UserEncoder(shape, task.scale, own)
            self.add_module("own", user_encoder)
            self.features = user_encoder.features
        elif len(task.frame.shape) == 3:
            image_encoder = Convolutions(shape, task.scale, convolutions)
            self.add_module("convolutions", image_encoder)
            self._add_activation("0", image_encoder.features, layer_norm)
        else:
            self.add_module("flatten", nn.Flatten())
            self.features = math.prod(shape)
        for depth, width in enumerate(hidden, 1):
            self.add_module(f"dense{depth}", linear(self.features, width))
            self._add_activation(str(depth), width, layer_norm)

    def _add_activation(self, suffix: str, features: int, layer_norm: bool) -> None:
        if layer_norm:
            self.add_module(f"norm{suffix}", nn.LayerNorm(features))
        # The convolutions give a view, and changing a view in place costs the backward pass three copies.
        self.add_module(f"relu{suffix}", nn.ReLU(inplace=not isinstance(self[-1], Convolutions)))
        self.features = features


def layer_into(shape: Shape, inputs: int) -> nn.Linear | nn.Conv2d:
    """A layer whose output has `shape`: dense for (units,), and a 3x3 convolution for (channels, rows, columns)."""
    if len(shape) == 1:
        return nn.Linear(inputs, shape[0])
    return nn.Conv2d(inputs, shape[0], 3, padding=1)


class ResidualBlock(nn.Module):
    """Two layers and a skip connection, on features of `shape`.

    It has no normalisation. It starts as the identity instead, which trains as well at these depths and costs less.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.first = layer_into(shape, shape[0])
        self.second = layer_into(shape, shape[0])
        for parameter in self.second.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.second(self.first(features).relu_()) + features
        return result.relu_()


def residual_blocks(shape: Shape, count: int) -> nn.Sequential:
    return nn.Sequential(*(ResidualBlock(shape) for _ in range(count)))


class ResidualBody(nn.Module):
    """An encoder, a stem layer of `width`, then residual blocks. `encode` gives [batch, *self.shape].

    `kind` is "mlp", "conv" or a user's `module:Name`, which all give a vector, or "resnet", which keeps the image's
    rows and columns. Networks inherit from this class, because checkpoints hold `stem` and `blocks` at their top level.
    """

    def __init__(self, frame: Field, history: int, scale: float, kind: str, width: int, blocks: int) -> None:
        super().__init__()
        input_shape = (history, *frame.shape)
        self._scale = scale
        self._is_boolean = frame.dtype == "bool"
        self.shape: Shape = (width, *frame.shape[:2]) if kind == "resnet" else (width,)
        self.own = UserEncoder(input_shape, scale, kind) if is_user_body(kind) else None
        self.convolutions = Convolutions(input_shape, scale) if kind == "conv" else None
        if encoder := self.own or self.convolutions:
            inputs = encoder.features
        elif kind == "resnet":
            inputs = history * frame.shape[2]
        else:
            inputs = math.prod(input_shape)
        self.stem = layer_into(self.shape, inputs)
        self.blocks = residual_blocks(self.shape, blocks)

    def encode(self, frames: Tensor) -> Tensor:
        if self.own:
            inputs = self.own(frames)
        elif self.convolutions:
            inputs = self.convolutions(frames).relu_()
        elif len(self.shape) == 3:
            inputs = history_as_channels(frames).float().permute(0, 3, 1, 2)
            if self._scale != 1:
                inputs = self._scale * inputs
        else:
            inputs = frames.flatten(1).float()
            if not self._is_boolean:
                # A symmetric logarithm, because a vector may hold flags beside unscaled counts and move numbers.
                inputs = inputs.sign() * inputs.abs().log1p()
        features: Tensor = self.blocks(self.stem(inputs).relu_())
        return features


class BodySettings(Section, frozen=True):
    """The settings of a `Body` and its optimizers, for an algorithm's settings to inherit."""

    body: Annotated[str, Meta(description="`module:Name` of your own network, in place of the convolutions.")] = ""
    convolutions: Annotated[
        tuple[tuple[Size, Size, Size], ...],
        Meta(description="For images: [channels, kernel, stride] of each layer. Empty: chosen by the image's size."),
    ] = ()
    hidden: Annotated[tuple[Size, ...], Meta(description="Widths of the dense layers.")] = (256, 256)
    layer_norm: Annotated[bool, Meta(description="Apply layer normalisation before each hidden activation.")] = False
    adam_epsilon: Annotated[float, Meta(gt=0, le=1, description="Epsilon in the denominator of Adam's update.")] = 1e-8
    muon: MuonScale = 0.0
    muon_decay: MuonDecay = 0.1

    def body_for(self, task: Task, linear: Callable[[int, int], nn.Module] = nn.Linear) -> Body:
        return Body(task, self.convolutions, self.hidden, self.layer_norm, linear, self.body)

    def optimizers(self, network: nn.Module, body: Body) -> dict[str, Optimizer]:
        """Optimizers for all of `network`. If Muon is on, it takes the dense layers of `body`."""
        dense = [layer.weight for layer in body if isinstance(layer, nn.Linear)]
        return optimizers_for(network, dense, self.muon, self.muon_decay, self.adam_epsilon)
