"""From stacked frames to a vector of features."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.errors import InputError
from protocol.settings import Section
from protocol.task import Task
from repertory._launch.plugins import find_class
from repertory.networks.optimizers import optimizers_for

Convolution = tuple[int, int, int]  # channels, kernel, stride
Size = Annotated[int, Meta(ge=1, le=65_536)]
SMALL_IMAGES = ((16, 3, 1),)  # Young and Tian, 2019
LARGE_IMAGES = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al., 2015
LARGE_SIDE = 36


def full_precision(head: nn.Module, features: Tensor) -> Tensor:
    """bfloat16 has two or three digits, too few for outputs that must tell near values apart."""
    with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
        outputs: Tensor = head(features.float())
    return outputs


class Convolutions(nn.Module):
    """[batch, history, height, width, channels] to [batch, features]. Channels stay last in memory."""

    def __init__(self, task: Task, layers: Sequence[Convolution]) -> None:
        super().__init__()
        height, width, channels = task.frame.shape
        channels *= task.history
        self.scale = task.scale
        self.layers = nn.ModuleList()
        for outputs, kernel, stride in layers or (LARGE_IMAGES if min(height, width) >= LARGE_SIDE else SMALL_IMAGES):
            if kernel > min(height, width):
                raise InputError(
                    f"algorithm.convolutions: a kernel of {kernel} does not fit its {height}x{width} input"
                )
            self.layers.append(nn.Conv2d(channels, outputs, kernel, stride))
            channels, height, width = outputs, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.features = channels * height * width

    def forward(self, frames: Tensor) -> Tensor:
        if frames.dtype == torch.bool and not torch.onnx.is_in_onnx_export():
            frames = frames.view(torch.uint8)  # which converts several times faster
        device = frames.device.type
        mixed = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
        images = (
            frames.permute(0, 2, 3, 1, 4).flatten(3).to(torch.get_autocast_dtype(device) if mixed else torch.float32)
        )
        images = (images if self.scale == 1 else images * self.scale).permute(0, 3, 1, 2)
        for index, layer in enumerate(self.layers):
            images = layer(images.relu_() if index else images)
        return images.permute(0, 2, 3, 1).flatten(1)


class OwnBody(nn.Module):
    """The user's module, which is given scaled floats."""

    def __init__(self, task: Task, path: str) -> None:
        super().__init__()
        self.scale, shape = task.scale, (task.history, *task.frame.shape)
        self.own = find_class(path, nn.Module, "network")(shape)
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
    """The user's `own` module, or convolutions if the frames are images. Then dense layers."""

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
        if own:
            self.add_module("own", first := OwnBody(task, own))
            self.features = first.features
        elif len(task.frame.shape) == 3:
            self.add_module("convolutions", image := Convolutions(task, convolutions))
            self._activate("0", image.features, layer_norm)
        else:
            self.add_module("flatten", nn.Flatten())
            self.features = task.history * math.prod(task.frame.shape)
        for depth, width in enumerate(hidden, 1):
            self.add_module(f"dense{depth}", linear(self.features, width))
            self._activate(str(depth), width, layer_norm)

    def _activate(self, suffix: str, features: int, layer_norm: bool) -> None:
        if layer_norm:
            self.add_module(f"norm{suffix}", nn.LayerNorm(features))
        # The convolutions give a view, and changing one in place costs the backward pass three copies.
        self.add_module(f"relu{suffix}", nn.ReLU(inplace=not isinstance(self[-1], Convolutions)))
        self.features = features


class BodySettings(Section, frozen=True):
    body: Annotated[str, Meta(description="`module:Name` of your own network, in place of the convolutions.")] = ""
    convolutions: Annotated[
        tuple[tuple[Size, Size, Size], ...],
        Meta(description="For images: [channels, kernel, stride] of each layer. Empty: chosen by the image's size."),
    ] = ()
    hidden: Annotated[tuple[Size, ...], Meta(description="Widths of the dense layers.")] = (256, 256)
    layer_norm: Annotated[bool, Meta(description="Normalise before each hidden activation.")] = False
    adam_epsilon: Annotated[float, Meta(gt=0, le=1, description="Adam's epsilon.")] = 1e-8
    muon: Annotated[
        float, Meta(ge=0, le=1000, description="Train hidden dense layers by Muon, at this times the rate. 0: by Adam.")
    ] = 0.0
    muon_decay: Annotated[float, Meta(ge=0, le=1000, description="Weight decay of those layers.")] = 0.1

    def body_for(self, task: Task, linear: Callable[[int, int], nn.Module] = nn.Linear) -> Body:
        return Body(task, self.convolutions, self.hidden, self.layer_norm, linear, self.body)

    def optimizers(self, network: nn.Module, body: Body) -> dict[str, Optimizer]:
        dense = [layer.weight for layer in body if isinstance(layer, nn.Linear)]
        return optimizers_for(network, dense, self.muon, self.muon_decay, self.adam_epsilon)
