"""Encoders: the first layers of a body, which turn stacked frames, [batch, history, *frame], into [batch, features]."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from protocol.errors import InputError
from protocol.interfaces.inputs import Input, tensors_of
from protocol.interfaces.task import EDGES, Part, Task
from protocol.process.users_modules import find_class
from repertory.networks.sets import ROW_FEATURES, SetEncoder, WordsEncoder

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


class Encoder(nn.Module):
    """Gives [batch, features]: first the `common` ones, and then any `per_action` for each action that has its own."""

    common: int
    per_action = 0
    features: int


class PartsEncoder(Encoder):
    """Encodes each part of an observation, and concatenates the results. A pointer's rows are its actions' features.

    An image gets convolutions and a dense layer, and beside images the vectors get a dense layer too. With `squash`,
    vectors first go through `symlog`. The rows of a set see the vectors and the texts.
    """

    def __init__(
        self, task: Task, layers: Sequence[Convolution] = (), squash: bool = False, differences: float = 0.0
    ) -> None:
        super().__init__()
        parts = shown_parts(task)
        self._squash = squash
        self._picked = task.pointer.part if task.pointer else None
        self._names = {
            kind: [name for name in parts if parts[name].kind == kind] for kind in ("vector", "image", "set", "words")
        }
        self.images = nn.ModuleList()
        for name in self._names["image"]:
            shape = (task.history, *parts[name].frame.shape)
            convolutions = Convolutions(shape, parts[name].scale, layers, differences)
            dense = nn.Linear(convolutions.features, PART_FEATURES)
            self.images.append(nn.Sequential(convolutions, nn.ReLU(), dense, nn.ReLU()))
        values = task.history * sum(parts[name].frame.shape[0] for name in self._names["vector"])
        self.vector = nn.Linear(values, PART_FEATURES) if values and self.images else None
        texts = [WordsEncoder(task.history) for _ in self._names["words"]]
        words = sum(text.features for text in texts)
        sets = [
            SetEncoder(parts[name], task.history, values + words, parts.get(name + EDGES))
            for name in self._names["set"]
        ]
        self.texts, self.sets = nn.ModuleList(texts), nn.ModuleList(sets)
        self.common = PART_FEATURES * len(self.images) + (PART_FEATURES if self.vector else values)
        self.features = self.common = self.common + words + sum(one.features for one in sets)
        if self._picked:
            self.per_action = ROW_FEATURES
            self.features += parts[self._picked].frame.shape[0] * ROW_FEATURES

    def forward(self, observation: Input) -> Tensor:
        given, names = tensors_of(observation), self._names
        features = [encoder(given[name]) for name, encoder in zip(names["image"], self.images, strict=True)]
        context = [encoder(given[name]) for name, encoder in zip(names["words"], self.texts, strict=True)]
        if names["vector"]:
            vector = torch.cat([given[name].flatten(1).float() for name in names["vector"]], 1)
            vector = symlog(vector) if self._squash else vector
            features.append(self.vector(vector).relu() if self.vector else vector)
        features += context
        context += [vector] if names["vector"] else []
        of_actions = []
        for name, encoder in zip(names["set"], self.sets, strict=True):
            summary, rows = encoder(given[name], torch.cat(context, 1) if context else None, given.get(name + EDGES))
            features.append(summary)
            of_actions += [rows.flatten(1)] if name == self._picked else []
        return torch.cat([*features, *of_actions], 1)


class UserEncoder(Encoder):
    """The user's `module:Name`, built from the input's shape, (history, *frame), and given frames as scaled floats.

    `parts` has the names of `Task.all_parts`. Unless that is only "observation", the class is built from the dict of
    shapes, and given a dict of tensors. It may also give the `logits` of so many actions.
    """

    def __init__(self, parts: Mapping[str, Part], history: int, path: str, logits: int = 0) -> None:
        super().__init__()
        self._parts = parts
        self._is_plain = list(parts) == ["observation"]
        network = find_class(path, nn.Module, "network")
        example = self._inputs({name: torch.zeros(2, history, *part.frame.shape) for name, part in parts.items()})
        shapes = {name: tuple(tensor.shape[1:]) for name, tensor in example.items()}
        try:
            self.own = network(shapes["observation"] if self._is_plain else shapes)
            # A trial call finds the output's size. Evaluation mode keeps it out of any running statistics.
            self.own.eval()
            with torch.no_grad():
                result = self.own(example["observation"] if self._is_plain else example)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if self._is_plain:
                raise
            raise InputError(
                f"network {path!r} raised {error!r}. The observation has several parts, so the network is built from "
                f"{shapes}, and given a dict of tensors. For one vector, add FlattenObservation to env.wrappers"
            ) from error
        self.own.train()
        results = result if isinstance(result, tuple) and len(result) == 2 else (result,)
        if not all(isinstance(one, Tensor) and one.ndim == 2 and len(one) == 2 for one in results):
            raise InputError(
                f"network {path!r} must give one tensor of [batch, features], or that and [batch, actions]"
            )
        self.features = self.common = results[0].shape[1]
        if len(results) == 2:
            if results[1].shape[1] != logits:
                raise InputError(
                    f"network {path!r} gives {results[1].shape[1]} logits, and there are {logits} discrete actions"
                )
            self.per_action = 1
            self.features += logits

    def _inputs(self, frames: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs: dict[str, Tensor] = {}
        for name, part in self._parts.items():
            if part.kind in ("set", "edges"):
                inputs |= {name: frames[name][..., 1:].float(), f"{name}/mask": frames[name][..., 0] > 0}
            else:
                inputs[name] = frames[name].long() if part.kind == "words" else part.scale * frames[name].float()
        return inputs

    def forward(self, frames: Input) -> Tensor:
        inputs = self._inputs(tensors_of(frames))
        result = self.own(inputs["observation"] if self._is_plain else inputs)
        return torch.cat(result, 1) if self.per_action else cast(Tensor, result)


def shown_parts(task: Task) -> dict[str, Part]:
    """Those that a network for this task takes. So only one that is built `for_critic` can see a privileged part."""
    parts = task.for_policy.all_parts
    return {name: part for name, part in parts.items() if not (task.blank and name == "observation")}
