"""Encoders: the first layers of a body, which turn stacked frames, [batch, history, *frame], into [batch, features]."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from protocol.errors import InputError
from protocol.interfaces.inputs import Input, Parts, tensors_of
from protocol.interfaces.task import Task
from protocol.process.users_modules import find_class

Shape = tuple[int, ...]
Convolution = tuple[int, int, int]  # channels, kernel, stride
SMALL_IMAGE_LAYERS = ((16, 3, 1),)  # Young and Tian, 2019
LARGE_IMAGE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al., 2015
LARGE_SIDE = 36  # the shortest side that the large image's layers fit
PART_FEATURES = 256  # of each part of an observation. An image's thousands of raw features would drown a short vector


def symlog(values: Tensor) -> Tensor:
    """A symmetric logarithm, for a vector that may hold flags beside unscaled counts and move numbers."""
    return values.sign() * values.abs().log1p()


def history_as_channels(frames: Tensor) -> Tensor:
    """[batch, history, height, width, channels] to [batch, height, width, history * channels]."""
    return frames.permute(0, 2, 3, 1, 4).flatten(3)


class Convolutions(nn.Module):
    """Image encoder: [batch, history, height, width, channels] to [batch, features], before the last ReLU.

    Without `layers`, they are chosen by the image's size. Channels stay last in memory. With `differences`, each frame
    but the latest is replaced by that multiple of its change to the next, in which a still background is 0.
    """

    def __init__(
        self, shape: Shape, scale: float, layers: Sequence[Convolution] = (), differences: float = 0.0
    ) -> None:
        super().__init__()
        history, height, width, channels = shape
        channels *= history
        if not layers:
            layers = LARGE_IMAGE_LAYERS if min(height, width) >= LARGE_SIDE else SMALL_IMAGE_LAYERS
        self.scale = scale
        self._history = history
        self._differences = differences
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
        dtype = torch.get_autocast_dtype(device) if autocast else torch.float32
        if self._differences:
            frames = frames.to(dtype)
            planes = (*(self._differences * (frames[:, 1:] - frames[:, :-1])).unbind(1), frames[:, -1])
        else:
            planes = frames.unbind(1)
        # For grey frames `history_as_channels` is only a view, which the convolution would reorder as floats, in both
        # its passes. Interleaving the bytes once is cheaper.
        stacked = torch.cat(planes, 3) if self._history > 1 else frames[:, 0]
        scaled = self.scale != 1
        images = stacked.to(dtype, copy=scaled)
        if scaled:
            images *= self.scale
        images = images.permute(0, 3, 1, 2)
        for index, layer in enumerate(self.layers):
            if index > 0:
                images = images.relu_()
            images = layer(images)
        return images.permute(0, 2, 3, 1).flatten(1)


class PartsEncoder(nn.Module):
    """Encodes each part of an observation to the same width, and concatenates them.

    An image gets convolutions and a dense layer, and the vector a dense layer. With `squash`, it first goes through
    `symlog`.
    """

    def __init__(
        self, task: Task, layers: Sequence[Convolution] = (), squash: bool = False, differences: float = 0.0
    ) -> None:
        super().__init__()
        self._squash = squash
        self._image_names = [name for name, frame in task.frames.items() if len(frame.shape) == 3]
        self.images = nn.ModuleList()
        for name in self._image_names:
            shape = (task.history, *task.frames[name].shape)
            convolutions = Convolutions(shape, task.scales[name], layers, differences)
            dense = nn.Linear(convolutions.features, PART_FEATURES)
            self.images.append(nn.Sequential(convolutions, nn.ReLU(), dense, nn.ReLU()))
        self.vector = None
        if "observation" not in self._image_names:
            self.vector = nn.Linear(task.history * math.prod(task.frame.shape), PART_FEATURES)
        self.features = PART_FEATURES * len(task.frames)

    def forward(self, parts: Parts) -> Tensor:
        features = [encoder(parts.tensors[name]) for name, encoder in zip(self._image_names, self.images, strict=True)]
        if self.vector:
            vector = parts.tensors["observation"].flatten(1)
            features.append(self.vector(symlog(vector) if self._squash else vector).relu())
        return torch.cat(features, 1)


class UserEncoder(nn.Module):
    """The user's `module:Name`, built from the input's shape, (history, *frame), and given frames as scaled floats.

    `shapes` and `scales` have the names of `Task.frames`. If there are several, the class is built from the dict of
    shapes, and given a dict of tensors.
    """

    def __init__(self, shapes: Mapping[str, Shape], scales: Mapping[str, float], path: str) -> None:
        super().__init__()
        self._scales = scales
        network = find_class(path, nn.Module, "network")
        try:
            self.own = network(dict(shapes) if len(shapes) > 1 else shapes["observation"])
            # A trial call finds the output's size. Evaluation mode keeps it out of any running statistics.
            self.own.eval()
            with torch.no_grad():
                features = self.forward(Parts({name: torch.zeros(2, *shape) for name, shape in shapes.items()}))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if len(shapes) == 1:
                raise
            raise InputError(
                f"network {path!r} raised {error!r}. The observation has several parts, so the network is built from "
                f"{dict(shapes)}, and given a dict of tensors. For one vector, add FlattenObservation to env.wrappers"
            ) from error
        self.own.train()
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            raise InputError(f"network {path!r} must give one tensor of [batch, features]")
        self.features = features.shape[1]

    def forward(self, frames: Input) -> Tensor:
        scaled = {name: self._scales[name] * tensor.float() for name, tensor in tensors_of(frames).items()}
        features: Tensor = self.own(scaled if len(scaled) > 1 else scaled["observation"])
        return features


def input_shapes(task: Task) -> dict[str, Shape]:
    """The shape, (history, *frame), of each of `Task.frames` in one network input."""
    return {name: (task.history, *frame.shape) for name, frame in task.frames.items()}
