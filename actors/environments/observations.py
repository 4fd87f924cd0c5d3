"""Encodes an environment's observations as frames: float vectors, or images with their channels last."""

from functools import cache
from typing import Any, Literal, Protocol

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from protocol.errors import InputError
from protocol.tables import Field
from protocol.task import Layout
from protocol.transport.packing import Array

ATARI_SCREEN = (210, 160, 3)
MIN_IMAGE_SIDE = 3


class Encoder(Protocol):
    frame: Field
    scale: float
    layout: Layout

    def many(self, observations: Any) -> Array:
        """Encode a vector environment's batch. The result is a copy, as environments may reuse their arrays."""

    def one(self, observation: Any) -> Array:
        """Encode a single environment's observation, as a batch of one."""


class Flat:
    scale = 1.0

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space, self._batched = space, batch_space(space, 1)
        self.frame = Field("float32", (spaces.flatdim(space),))
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        boxes = {name: part.shape for name, part in parts.items() if isinstance(part, spaces.Box)}
        self.layout: Layout = boxes if len(boxes) == len(parts) else {}

    def many(self, observations: Any) -> Array:
        if isinstance(self._space, spaces.Box):
            return np.array(observations, np.float32).reshape(len(observations), -1)
        if self.layout:
            parts = [observations[name].reshape(len(observations[name]), -1) for name in self.layout]
            return np.concatenate(parts, axis=1, dtype=np.float32)
        if isinstance(self._space, spaces.Discrete):
            return np.array(observations[:, None] - self._space.start == np.arange(self._space.n), np.float32)
        return np.array([spaces.flatten(self._space, one) for one in iterate(self._batched, observations)], np.float32)

    def one(self, observation: Any) -> Array:
        frame = np.array(spaces.flatten(self._space, observation), np.float32)
        _check_shape(frame.shape, self.frame.shape)
        return frame[None]


class Image:
    def __init__(self, space: spaces.Box | spaces.MultiBinary, channels_first: bool) -> None:
        self._shape = shape = space.shape
        self.layout: Layout = {}
        self._channels_first = channels_first and len(shape) == 3
        stored = (*shape[1:], shape[0]) if self._channels_first else (*shape, 1)[:3]
        if isinstance(space, spaces.MultiBinary) or space.dtype == np.bool_:
            self.frame, self.scale = Field("bool", stored), 1.0
        else:
            self.frame = Field("uint8" if space.dtype == np.uint8 else "float32", stored)
            peak = max(abs(float(space.low.min())), abs(float(space.high.max())))
            self.scale = 1 / peak if 1 < peak <= 255 else 1.0

    def many(self, observations: Any) -> Array:
        images = np.moveaxis(observations, 1, -1) if self._channels_first else observations
        return np.array(images, self.frame.dtype, order="C").reshape(-1, *self.frame.shape)

    def one(self, observation: Any) -> Array:
        _check_shape(np.shape(observation), self._shape)
        return self.many(np.asarray(observation)[None])


class AtariImage(Image):
    """ale-py's frames, which come in a stack of one. `one` also shrinks a plain `gymnasium.make` screen."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(spaces.Box(0, 255, space.shape[1:], np.uint8), channels_first=False)

    def one(self, observation: Any) -> Array:
        image = np.asarray(observation)
        height, width, channels = self.frame.shape
        if image.shape == ATARI_SCREEN:
            planes = np.moveaxis(image, -1, 0) if channels == 3 else (image @ [0.299, 0.587, 0.114])[None]
            small = _area_weights(ATARI_SCREEN[0], height) @ planes @ _area_weights(ATARI_SCREEN[1], width).T
            return self.many(np.moveaxis(small, 0, -1).round())
        _check_shape(image.squeeze().shape, self._shape)
        return self.many(image)


@cache
def _area_weights(source: int, target: int) -> Array:
    """[target, source]: how much of each source pixel lies under each target pixel."""
    edges, pixels = np.linspace(0, source, target + 1)[:, None], np.arange(source)
    overlap: Array = (np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)).clip(0)
    return np.asarray(overlap * target / source)


def _check_shape(given: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if given != expected:
        raise InputError(f"the observation has shape {given}, but this environment's have {expected}")


def encoder_for(space: spaces.Space[Any], channels: Literal["auto", "first", "last"]) -> Encoder:
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        shape = space.shape
        first = len(shape) == 3 and (channels == "first" or (channels == "auto" and shape[0] < shape[2]))
        sides = shape[1:] if first else shape[:2]
        pictorial = len(shape) == 3 or (len(shape) == 2 and space.dtype in (np.uint8, np.bool_))
        if pictorial and min(sides) >= MIN_IMAGE_SIDE:
            return Image(space, first)
    try:
        flattenable = space.is_np_flattenable
    except NotImplementedError:
        flattenable = False
    if not flattenable:
        raise InputError(f"the observation space {space} cannot be flattened to a vector of fixed size")
    return Flat(space)


class FrameStack:
    """The last frames of each environment, oldest first. An episode's first frame fills its stack."""

    def __init__(self, history: int) -> None:
        self._history = history
        self._stack: Array | None = None

    def push(self, frames: Array, first: Array) -> Array:
        newest = frames[:, None]
        if self._stack is None or self._history == 1:
            self._stack = newest if self._history == 1 else newest.repeat(self._history, axis=1)
        else:
            self._stack = np.concatenate([self._stack[:, 1:], newest], axis=1)
            self._stack[first] = newest[first]
        return self._stack
