"""Bodies: the part of a network that turns stacked frames, [batch, history, *frame], into features for its heads.

Every body starts with an encoder: the user's module, convolutions, or plain flattening. `Body` follows it with dense
layers, for DQN and IMPALA. `ResidualBody` follows it with residual blocks, for AlphaZero and MuZero.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal, cast

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.errors import InputError
from protocol.interfaces.inputs import Input, tensors_of
from protocol.interfaces.task import Part, Task
from protocol.settings import Section
from protocol.tables import Field
from repertory.networks.encoders import (
    Convolutions,
    Encoder,
    PartsEncoder,
    Shape,
    UserEncoder,
    history_as_channels,
    shown_parts,
    symlog,
)
from repertory.networks.normalizers import (
    NormalizeObservations,
    NormalizeRewards,
    ObservationNormalizer,
    RewardNormalizer,
    normalized_task,
)
from repertory.networks.optimizers import MuonDecay, MuonScale, optimizers_for

Size = Annotated[int, Meta(ge=1, le=65_536)]


def full_precision(head: nn.Module, features: Tensor) -> Tensor:
    """Run `head` in float32, even under autocast: bfloat16's two or three digits cannot tell close values apart."""
    with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
        outputs: Tensor = head(features.float())
    return outputs


def leading(features: Tensor, count: int) -> Tensor:
    """The first `count` along the last axis, which leaves out those of single actions."""
    return features if features.shape[-1] == count else features[..., :count]


def is_user_body(body: str) -> bool:
    """Whether a `body` setting is the `module:Name` of a user's class, and not the name of a built-in body."""
    return ":" in body


def check_body(body: str, built_in: Sequence[str]) -> None:
    if body not in built_in and not is_user_body(body):
        choices = ", ".join(map(repr, built_in))
        raise InputError(f"unknown body {body!r} in [algorithm]. Use {choices}, or module:Name for your own network")


class Body(nn.Sequential):
    """An encoder, then dense layers of the widths `settings.hidden`. Gives [batch, features].

    The encoder is the user's class if `settings.body` names one, convolutions for an image, a `PartsEncoder` for
    several parts, and otherwise flattening. It takes no privileged part. The first `common` features are those of the
    dense layers. Any others bypass those, `per_action` for each action that has its own.
    """

    def __init__(
        self, task: Task, settings: "BodySettings", linear: Callable[[int, int], nn.Module] = nn.Linear
    ) -> None:
        super().__init__()
        self.settings = settings
        self.per_action = bypassing = 0
        task = task.for_policy
        shape = (task.history, *task.frame.shape)
        if settings.body or task.parts:
            encoder: Encoder
            if settings.body:
                encoder = UserEncoder(shown_parts(task), task.history, settings.body, sum(task.choices))
            else:
                encoder = PartsEncoder(task, settings.convolutions, differences=settings.frame_differences)
            self.add_module("own" if settings.body else "parts", encoder)
            self.common, self.per_action, bypassing = (
                encoder.common,
                encoder.per_action,
                encoder.features - encoder.common,
            )
        elif len(task.frame.shape) == 3:
            image_encoder = Convolutions(shape, task.scale, settings.convolutions, settings.frame_differences)
            self.add_module("convolutions", image_encoder)
            self._add_activation("0", image_encoder.features)
        else:
            self.add_module("flatten", nn.Flatten())
            self.common = math.prod(shape)
        self._encoded = self.common
        for depth, width in enumerate(settings.hidden, 1):
            self.add_module(f"dense{depth}", linear(self.common, width))
            self._add_activation(str(depth), width)
        self.features = self.common + bypassing

    def forward(self, observation: Input) -> Tensor:
        encoder, *layers = self
        encoded: Tensor = encoder(
            observation if isinstance(encoder, Encoder) else tensors_of(observation)["observation"]
        )
        features = leading(encoded, self._encoded)
        for layer in layers:
            features = layer(features)
        return torch.cat([features, encoded[:, self._encoded :]], 1) if self.per_action else features

    def _add_activation(self, suffix: str, features: int) -> None:
        if self.settings.layer_norm:
            self.add_module(f"norm{suffix}", nn.LayerNorm(features))
        if self.settings.activation == "tanh" and suffix != "0":  # the convolutions keep their ReLU
            self.add_module(f"tanh{suffix}", nn.Tanh())
        else:
            # The convolutions give a view, and changing a view in place costs the backward pass three copies.
            self.add_module(f"relu{suffix}", nn.ReLU(inplace=not isinstance(self[-1], Convolutions)))
        self.common = features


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
    An `encoder` that is given takes the place of the one that `kind` names.
    """

    def __init__(
        self,
        frame: Field,
        history: int,
        scale: float,
        kind: str,
        width: int,
        blocks: int,
        encoder: Encoder | None = None,
    ) -> None:
        super().__init__()
        input_shape = (history, *frame.shape)
        self._scale = scale
        self._is_boolean = frame.dtype == "bool"
        self.shape: Shape = (width, *frame.shape[:2]) if kind == "resnet" else (width,)
        if encoder is None and is_user_body(kind):
            encoder = UserEncoder({"observation": Part(frame, "image", scale)}, history, kind)
        self.own = encoder
        self.convolutions = Convolutions(input_shape, scale) if kind == "conv" and not encoder else None
        if first_layers := self.own or self.convolutions:
            inputs = first_layers.features
        elif kind == "resnet":
            inputs = history * frame.shape[2]
        else:
            inputs = math.prod(input_shape)
        self.stem = layer_into(self.shape, inputs)
        self.blocks = residual_blocks(self.shape, blocks)

    def encode(self, frames: Input) -> Tensor:
        if self.own:
            inputs = self.own(frames)
        elif self.convolutions:
            inputs = self.convolutions(frames).relu_()
        else:
            assert isinstance(frames, Tensor)
            inputs = self._without_encoder(frames)
        features: Tensor = self.blocks(self.stem(inputs).relu_())
        return features

    def _without_encoder(self, frames: Tensor) -> Tensor:
        """The stem's input: scaled planes for a ResNet, and otherwise a flat vector."""
        if len(self.shape) == 3:
            planes = history_as_channels(frames).float().permute(0, 3, 1, 2)
            return planes if self._scale == 1 else self._scale * planes
        vector = frames.flatten(1).float()
        return vector if self._is_boolean else symlog(vector)


class BodySettings(Section, frozen=True):
    """The settings of a `Body` and its optimizers, for an algorithm's settings to inherit."""

    body: Annotated[str, Meta(description="`module:Name` of your own network, in place of the convolutions.")] = ""
    convolutions: Annotated[
        tuple[tuple[Size, Size, Size], ...],
        Meta(description="For images: [channels, kernel, stride] of each layer. Empty: chosen by the image's size."),
    ] = ()
    frame_differences: Annotated[
        float,
        Meta(
            ge=0,
            le=1000,
            description="For a stack of images: the convolutions get the latest, and this multiple of each change from "
            "one to the next, so that small moving objects stand out. 0: they get the images.",
        ),
    ] = 0.0
    hidden: Annotated[tuple[Size, ...], Meta(description="Widths of the dense layers.")] = (256, 256)
    activation: Annotated[Literal["relu", "tanh"], Meta(description="Activation of the dense layers.")] = "relu"
    layer_norm: Annotated[bool, Meta(description="Apply layer normalisation before each hidden activation.")] = False
    adam_epsilon: Annotated[float, Meta(gt=0, le=1, description="Epsilon in the denominator of Adam's update.")] = 1e-8
    muon: MuonScale = 0.0
    muon_decay: MuonDecay = 0.1
    muon_convolutions: Annotated[bool, Meta(description="Muon also trains the convolutions after the first.")] = False

    def body_for(self, task: Task, linear: Callable[[int, int], nn.Module] = nn.Linear) -> Body:
        return Body(task, self, linear)

    def optimizers(self, network: nn.Module, body: Iterable[nn.Module], prefix: str = "") -> dict[str, Optimizer]:
        """Optimizers for all of `network`, as `adam` and `muon` after `prefix`. Muon takes `body`'s dense layers."""
        hidden = [layer.weight for layer in body if isinstance(layer, nn.Linear)]
        if self.muon_convolutions:
            encoders = [module for module in network.modules() if isinstance(module, Convolutions)]
            hidden += [cast(Tensor, layer.weight) for encoder in encoders for layer in encoder.layers[1:]]
        optimizers = optimizers_for(network, hidden, self.muon, self.muon_decay, self.adam_epsilon)
        return {prefix + name: optimizer for name, optimizer in optimizers.items()}


class NormalizedBodySettings(BodySettings, frozen=True):
    """`BodySettings` for an algorithm that keeps the two normalisers in its networks, applies them and updates them."""

    normalize_observations: NormalizeObservations = False
    normalize_rewards: NormalizeRewards = False

    def body_for(self, task: Task, linear: Callable[[int, int], nn.Module] = nn.Linear) -> Body:
        """A body that takes the output of `observation_normalizer`."""
        return super().body_for(normalized_task(task, self.normalize_observations), linear)

    def observation_normalizer(self, task: Task) -> ObservationNormalizer:
        return ObservationNormalizer(task, self.normalize_observations)

    def reward_normalizer(self, gamma: float) -> RewardNormalizer:
        return RewardNormalizer(gamma, self.normalize_rewards)
