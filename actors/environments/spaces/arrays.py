"""The encoders of an observation's parts of a fixed size: one vector of floats, and images with their channels last."""

from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from actors.environments.atari import screens_shape, shrink
from actors.environments.spaces.records import AnySpace, Keys, name_of, part_at
from protocol.errors import InputError
from protocol.interfaces.task import Part
from protocol.tables import Field
from protocol.transport.packing import Array

MIN_IMAGE_SIDE = 3
MASK_KEY = "action_mask"
Float = Literal["float32", "float64"]


class Flat:
    """Flattens some parts of an observation into one vector of floats, as `gymnasium.spaces.flatten` does.

    As in the other encoders, `many` takes a vector environment's batch, and `one` a single observation. Both return a
    new batch, because environments may reuse their arrays.
    """

    def __init__(self, parts: dict[Keys, AnySpace], dtype: Float) -> None:
        self._parts = parts
        self.sizes = [size for space in parts.values() for size in _one_hot_sizes(space)]  # as `OneHots` takes them
        self.frame = Field(dtype, (sum(self.sizes),))
        self.part = Part(self.frame, "vector")

    def swapped(self, one: str, other: str) -> tuple[int, ...]:
        """The order of the vector's values in which two keys have changed places. Empty if their sizes differ."""
        owners = np.repeat([str(keys[:1]) for keys in self._parts], list(map(spaces.flatdim, self._parts.values())))
        ours, theirs = (np.flatnonzero(owners == str((key,))) for key in (one, other))
        if len(ours) != len(theirs):
            return ()
        order = np.arange(len(owners))
        order[ours], order[theirs] = theirs, ours
        return tuple(order.tolist())

    def many(self, observations: Any) -> Array:
        parts = [_flatten_batch(space, part_at(observations, keys)) for keys, space in self._parts.items()]
        return np.concatenate(parts, axis=1, dtype=self.frame.dtype)

    def one(self, observation: Any) -> Array:
        parts = []
        for keys, space in self._parts.items():
            value = part_at(observation, keys)
            if isinstance(space, spaces.Discrete) and not 0 <= value - space.start < space.n:
                raise InputError(f"{name_of('observation', keys)} is {value}, which is outside {space}")
            if isinstance(space, spaces.MultiDiscrete):
                _check_shape(np.shape(value), space.shape)
                if ((value < space.start) | (value - space.start >= space.nvec)).any():
                    raise InputError(f"{name_of('observation', keys)} is {value}, which is outside {space}")
            parts.append(np.asarray(spaces.flatten(space, value), self.frame.dtype))
        frame = np.concatenate(parts)
        _check_shape(frame.shape, self.frame.shape)
        return frame[None]


def _one_hot_sizes(space: AnySpace) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [int(size) for size in space.nvec.flat]
    return [1] * spaces.flatdim(space)


def _flatten_batch(space: AnySpace, batch: Any) -> Array:
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return np.asarray(batch).reshape(len(batch), -1)
    if isinstance(space, spaces.Discrete):
        return np.asarray(np.asarray(batch)[:, None] - space.start == np.arange(space.n))
    return np.array([spaces.flatten(space, one) for one in iterate(batch_space(space, 1), batch)], np.float32)


class Image:
    """Encodes the image at `keys` as [height, width, channels]. The frames of a stack become further channels."""

    def __init__(self, space: spaces.Box | spaces.MultiBinary, channels_first: bool, keys: Keys, dtype: Float) -> None:
        self._shape = shape = space.shape
        self._keys = keys
        self._channels_first = channels_first
        height, width = shape[-2:] if channels_first or len(shape) == 2 else shape[-3:-1]
        stored = (height, width, int(np.prod(shape)) // (height * width))
        if isinstance(space, spaces.MultiBinary) or space.dtype == np.bool_:
            self.frame, scale = Field("bool", stored), 1.0
        else:
            self.frame = Field("uint8" if space.dtype == np.uint8 else dtype, stored)
            peak = max(abs(float(space.low.min())), abs(float(space.high.max())))
            scale = 1 / peak if 1 < peak <= 255 else 1.0
        self.part = Part(self.frame, "image", scale)

    def many(self, observations: Any) -> Array:
        return self._encode(part_at(observations, self._keys))

    def one(self, observation: Any) -> Array:
        image = np.asarray(part_at(observation, self._keys))
        _check_shape(image.shape, self._shape)
        return self._encode(image[None])

    def _encode(self, images: Array) -> Array:
        if self._channels_first:
            images = np.moveaxis(images, -3, -1)
        if len(self._shape) == 4:
            images = np.moveaxis(images, 1, -2)
        return np.array(images, self.frame.dtype, order="C").reshape(-1, *self.frame.shape)


class AtariImage(Image):
    """ale-py's frames, which come in a stack, usually of one. `one` also shrinks plain `gymnasium.make` screens."""

    def __init__(self, space: spaces.Box) -> None:
        self._frames = space.shape  # [stack, height, width], and in colour an axis of channels
        super().__init__(space, channels_first=len(space.shape) == 3, keys=(), dtype="float32")

    def one(self, observation: Any) -> Array:
        image = np.asarray(observation)
        if screens_shape(image.shape) and image.size != np.prod(self._frames):
            image = shrink(image, self._frames[1], self._frames[2], grey=len(self._frames) == 3)
        _check_shape(image.squeeze().shape, tuple(size for size in self._frames if size > 1))
        return self.many(image.reshape(1, *self._frames))


def _check_shape(given: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if given != expected:
        raise InputError(f"the observation has shape {given}, but this environment's have {expected}")


def image_at(keys: Keys, space: AnySpace, channels: Literal["auto", "first", "last"], dtype: Float) -> Image | None:
    """The encoder for this part if it is an image or a stack of images, and otherwise None."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or keys == (MASK_KEY,):
        return None
    shape = space.shape[1:] if len(space.shape) == 4 else space.shape
    first = len(shape) == 3 and (channels == "first" or (channels == "auto" and shape[0] < shape[2]))
    sides = shape[1:] if first else shape[:2]
    pictorial = len(shape) == 3 or (len(shape) == 2 and space.dtype in (np.uint8, np.bool_))
    return Image(space, first, keys, dtype) if pictorial and min(sides) >= MIN_IMAGE_SIDE else None
