"""Encodes an environment's observations as frames: float vectors, or images with their channels last."""

from contextlib import suppress
from copy import deepcopy
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from actors.environments.atari import screens_shape, shrink
from actors.environments.spaces.precision import wide_parts
from actors.environments.spaces.records import (
    MAX_WIDTH,
    AnySpace,
    Keys,
    is_flattenable,
    leaves,
    name_of,
    part_at,
    same_value,
    summary_of,
)
from protocol.errors import InputError
from protocol.finite import check_finite
from protocol.formats.spaces import Reading
from protocol.interfaces.task import Layout, OneHots, Situation
from protocol.settings import EnvSettings
from protocol.tables import Field
from protocol.transport.packing import Array

MIN_IMAGE_SIDE = 3
MASK_KEY = "action_mask"
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
Float = Literal["float32", "float64"]


class Flat:
    """Flattens some parts of an observation into one vector of floats, as `gymnasium.spaces.flatten` does.

    As in the other encoders, `many` takes a vector environment's batch, and `one` a single observation. Both return a
    new batch, because environments may reuse their arrays.
    """

    scale = 1.0

    def __init__(self, parts: dict[Keys, AnySpace], dtype: Float) -> None:
        self._parts = parts
        self.sizes = [size for space in parts.values() for size in _one_hot_sizes(space)]  # as `OneHots` takes them
        self.frame = Field(dtype, (sum(self.sizes),))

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
            self.frame, self.scale = Field("bool", stored), 1.0
        else:
            self.frame = Field("uint8" if space.dtype == np.uint8 else dtype, stored)
            peak = max(abs(float(space.low.min())), abs(float(space.high.max())))
            self.scale = 1 / peak if 1 < peak <= 255 else 1.0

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


def _check_finite(name: str, values: Array) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"{name} holds {values[~np.isfinite(values)][0]}, which is not a finite {values.dtype}")


def _image_at(keys: Keys, space: AnySpace, channels: Literal["auto", "first", "last"], dtype: Float) -> Image | None:
    """The encoder for this part if it is an image or a stack of images, and otherwise None."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or keys == (MASK_KEY,):
        return None
    shape = space.shape[1:] if len(space.shape) == 4 else space.shape
    first = len(shape) == 3 and (channels == "first" or (channels == "auto" and shape[0] < shape[2]))
    sides = shape[1:] if first else shape[:2]
    pictorial = len(shape) == 3 or (len(shape) == 2 and space.dtype in (np.uint8, np.bool_))
    return Image(space, first, keys, dtype) if pictorial and min(sides) >= MIN_IMAGE_SIDE else None


class Observations:
    """An observation space as images and at most one vector.

    `encoders` has the names of `Task.frames`: "observation" is the vector, or without one the first image.
    """

    def __init__(self, space: AnySpace, settings: EnvSettings, reading: Reading, atari: bool = False) -> None:
        left_out: dict[Keys, AnySpace] = {}
        vector: dict[Keys, AnySpace] = {}
        images: list[tuple[Image, dict[str, AnySpace]]] = []
        parts = dict(leaves(space))
        only_text = all(isinstance(part, spaces.Text) for part in parts.values())
        chosen = reading.float64_parts
        precise = {keys for keys in parts if name_of("observation", keys) in (chosen or ())}
        if chosen is None:
            precise = set(wide_parts(space))
        for keys, part in parts.items():
            name = name_of("observation", keys)
            image = _image_at(keys, part, settings.channels, "float64" if keys in precise else "float32")
            if atari and isinstance(part, spaces.Box):
                images.append((AtariImage(part), {name: part}))
            elif image and (not reading.flat or (not keys and len(part.shape or ()) < 4)):
                images.append((image, {name: part}))
            elif not is_flattenable(part) or (isinstance(part, spaces.Text) and not reading.flat and not only_text):
                left_out[keys] = part
            else:
                vector[keys] = part
        if not (vector or images):
            raise InputError(
                f"environment {settings.name!r}: its observation space, {summary_of(space)}, cannot be flattened to a "
                "vector of fixed size, and holds no image"
            )
        self.left_out = {name_of("observation", keys): part for keys, part in left_out.items()}
        self._taken = [keys for keys in parts if keys not in left_out]
        self._name = settings.name
        self._wrappers = ", ".join(one if isinstance(one, str) else one.name for one in settings.wrappers)
        self._constant = left_out if reading.refuses_varying else {}
        self._first: dict[Keys, Any] = {}  # the first value of each constant part
        self.encoders: dict[str, Flat | Image] = {}
        self.sources: dict[str, dict[str, AnySpace]] = {}  # the parts that each encoder takes, by name
        self.one_hots: OneHots | None = None
        if (width := sum(map(spaces.flatdim, vector.values()))) > MAX_WIDTH:
            raise InputError(
                f"environment {settings.name!r}: its observation flattens to {width:,} values, and the limit is "
                f"{MAX_WIDTH:,}. A Discrete(n) counts as n: give a large one as a MultiDiscrete or a Box"
            )
        if vector:
            dtype: Float = "float64" if precise & vector.keys() else "float32"
            self.encoders["observation"] = flat = Flat(vector, dtype)
            self.sources["observation"] = {name_of("observation", keys): part for keys, part in vector.items()}
            if max(flat.sizes, default=1) > 1:
                self.one_hots = OneHots(flat.sizes, dtype)
        for image, source in images:
            column = next(iter(source)) if self.encoders else "observation"
            self.encoders[column] = image
            self.sources[column] = source
        self.indexed = self.one_hots if reading.indexed else None
        self.layout: Layout = {}
        if isinstance(space, spaces.Dict) and not images:
            boxes = {name: part.shape for name, part in space.spaces.items() if isinstance(part, spaces.Box)}
            self.layout = boxes if len(boxes) == len(space.spaces) else {}

    def many(self, observations: Any) -> dict[str, Array]:
        """Encode a vector environment's batch."""
        self._check_constant(observations)
        return {name: encoder.many(observations) for name, encoder in self.encoders.items()}

    def finite(self, observations: Any) -> dict[str, Array]:
        """As `many`, but raises NotFiniteError for NaN and infinity."""
        frames = self.many(observations)
        for name, frame in frames.items():
            check_finite(self._name, f"an {name}", frame)
        return frames

    def _check_constant(self, observations: Any) -> None:
        """Refuse a part that no network takes, once it varies. A constant part tells the agent nothing."""
        for keys, space in self._constant.items():
            for value in part_at(observations, keys):
                if keys not in self._first:
                    self._first[keys] = deepcopy(value)
                elif not same_value(value, self._first[keys]):
                    raise InputError(
                        f"environment {self._name!r}: {name_of('observation', keys)} ({summary_of(space)}) varies, and "
                        "no network can take it. Give it as a Discrete or a Box. If the agent does not need it, drop "
                        'it, as with env.wrappers = [{ name = "FilterObservation", kwargs = { filter_keys = [...] } }]'
                    )

    def one(self, observation: Any) -> dict[str, Array]:
        """Encode a single environment's observation, as a batch of one. Refuses NaN and infinity."""
        for keys in self._taken:  # before a cast to integers hides such a value
            name = name_of("observation", keys)
            try:
                value = part_at(observation, keys)
            except (LookupError, TypeError):
                wrapped = f". The run played behind env.wrappers: {self._wrappers}" if self._wrappers else ""
                raise InputError(f"the observation has no {name}{wrapped}") from None
            with suppress(ValueError):  # a value of a OneOf is no array
                value = np.asarray(value)
            if isinstance(value, np.ndarray):
                _check_finite(name, value)
        with np.errstate(over="ignore"):
            frames = {name: encoder.one(observation) for name, encoder in self.encoders.items()}
        for name, frame in frames.items():
            _check_finite(name, frame)
        return frames


class FrameStack:
    """The last frames of each environment, oldest first. An episode's first frame fills its stack."""

    def __init__(self, history: int) -> None:
        self._history = history
        self._stacks: dict[str, Array] = {}

    def push(self, frames: dict[str, Array], legal: Array | None, first: Array) -> Situation:
        """Add the newest frames, [environments, *frame] by name, and return the policy's input."""
        stacks = {name: self._push(name, frame[:, None], first) for name, frame in frames.items()}
        return Situation(stacks.pop("observation"), legal, first, images=stacks)

    def restart(self, situation: Situation, frames: dict[str, Array], legal: Array | None, first: Array) -> Situation:
        """The newest `situation`, but with the first `frames` of new episodes where `first` is True."""
        stacks = {name: stack.copy() for name, stack in situation.frames.items()}
        for name, stack in stacks.items():
            stack[first] = frames[name][first, None]
        self._stacks = dict(stacks)
        if legal is not None and situation.legal is not None:
            legal = np.where(first[:, None], legal, situation.legal)
        return Situation(stacks.pop("observation"), legal, situation.first | first, images=stacks)

    def _push(self, name: str, newest: Array, first: Array) -> Array:
        if self._history == 1:
            return newest
        if name in self._stacks:
            stack = np.concatenate([self._stacks[name][:, 1:], newest], axis=1)
            stack[first] = newest[first]
        else:
            stack = newest.repeat(self._history, axis=1)
        self._stacks[name] = stack
        return stack
