"""Atari's screens: shrinking one as ale-py's vector environment does, and showing that environment's games in full."""

import sys
from functools import cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper

from actors.environments.layers import layers
from protocol.transport.packing import Array

SCREEN_HEIGHT, SCREEN_WIDTH = 210, 160  # a few games have a taller screen
FULL_SCREEN = {"img_height": SCREEN_HEIGHT, "img_width": SCREEN_WIDTH, "grayscale": False}
GREY_WEIGHTS = (0.2989, 0.587, 0.114)  # of red, green and blue in the emulator's palette


def emulator_of(env: Any) -> Any:
    """The single environment of ale-py that `env` is or wraps, or None."""
    module = sys.modules.get("ale_py.env")
    innermost = layers(env)[-1]
    return innermost if module and isinstance(innermost, module.AtariEnv) else None


def screens_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """`shape` as [stack, height, width, channels] if it is that of a whole screen or a stack of them, or else None."""
    if shape[-1:] == (SCREEN_WIDTH,):
        shape = (*shape, 1)
    if len(shape) == 3:
        shape = (1, *shape)
    whole = len(shape) == 4 and shape[1] >= SCREEN_HEIGHT and shape[2] == SCREEN_WIDTH and shape[3] in (1, 3)
    return shape if whole else None


def shrink(screens: Array, height: int, width: int, grey: bool) -> Array:
    """Return the frames, [stack, height, width] or in colour [..., 3], that ale-py's vector environment would make.

    Each pixel is the mean of the area that it covers. The sums are made in OpenCV's precision and order, so that they
    also round as its sums do.
    """
    shape = screens_shape(screens.shape)
    assert shape
    rounded = np.asarray if screens.dtype.kind == "f" else np.round
    frames = []
    for screen in screens.reshape(shape):
        if grey and shape[-1] == 3:
            screen = rounded(screen @ GREY_WEIGHTS)[..., None]
        columns = _shrink_rows(screen.astype(np.float32).swapaxes(0, 1), width)
        frames.append(rounded(_shrink_rows(columns.swapaxes(0, 1), height)))
    shrunk = np.array(frames, screens.dtype)
    return shrunk[..., 0] if shrunk.shape[-1] == 1 else shrunk


def _shrink_rows(image: Array, count: int) -> Array:
    rows, weights = _overlaps(len(image), count)
    return np.asarray((image[rows] * weights[..., None, None]).sum(0))


@cache
def _overlaps(source: int, target: int) -> tuple[Array, Array]:
    """The source pixels under each target pixel, in order, and their shares of it. Both are [overlaps, target]."""
    edges = np.linspace(0, source, target + 1)
    pixels = edges[:-1].astype(int) + np.arange(source // target + 2)[:, None]
    overlap = (np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)).clip(0)
    return pixels.clip(max=source - 1), (overlap * target / source).astype(np.float32)


class ShrunkScreens(gymnasium.ObservationWrapper[Any, Any, Any], RecordConstructorArgs):
    """Gives the frames of ale-py's vector environment, whose arguments it takes, in place of whole screens."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], img_height: int = 84, img_width: int = 84, grayscale: bool = True
    ) -> None:
        RecordConstructorArgs.__init__(self, img_height=img_height, img_width=img_width, grayscale=grayscale)
        super().__init__(env)
        self._size = (img_height, img_width, grayscale)
        screens = env.observation_space
        assert isinstance(screens, spaces.Box)
        shape = self.observation(screens.low).shape
        self.observation_space = spaces.Box(screens.low.min(), screens.high.max(), shape, screens.low.dtype.type)

    def observation(self, observation: Any) -> Array:
        return shrink(np.asarray(observation), *self._size)


class RenderedAtari(VectorWrapper):
    """ale-py's vector environment cannot render. A `twin` with `FULL_SCREEN` gets the same seeds and actions."""

    def __init__(self, env: VectorEnv[Any, Any, Any], twin: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        self._twin = twin

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._screens, _ = self._twin.reset(seed=seed, options=options)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        self._screens, *_ = self._twin.step(actions)
        return self.env.step(actions)

    def render(self) -> tuple[Any, ...]:
        return tuple(self._screens[:, -1])

    def close(self, **kwargs: Any) -> None:
        self._twin.close()
        super().close(**kwargs)
