"""Atari's screens: shrinking one as ale-py's vector environment does, and showing that environment's games in full."""

from functools import cache
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from protocol.transport.packing import Array

SCREEN_HEIGHT, SCREEN_WIDTH = 210, 160  # a few games have a taller screen
FULL_SCREEN = {"img_height": SCREEN_HEIGHT, "img_width": SCREEN_WIDTH, "grayscale": False}
GREY_WEIGHTS = (0.2989, 0.587, 0.114)  # of red, green and blue in the emulator's palette


def is_screen(image: Array) -> bool:
    """Whether `image` has the shape of what a plain `gymnasium.make` gives: a whole screen in colour."""
    return image.shape[1:] == (SCREEN_WIDTH, 3) and len(image) >= SCREEN_HEIGHT


def shrink(screen: Array, height: int, width: int, grey: bool) -> Array:
    """Return the frame, [height, width, channels], that ale-py's vector environment makes of a colour screen.

    Each pixel is the mean of the area that it covers. The sums are made in OpenCV's precision and order, so that they
    also round as its sums do.
    """
    if grey:
        screen = (screen @ GREY_WEIGHTS).round()[..., None]
    columns = _shrink_rows(screen.astype(np.float32).swapaxes(0, 1), width)
    return _shrink_rows(columns.swapaxes(0, 1), height).round().astype(np.uint8)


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
