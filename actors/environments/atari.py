"""Gives an Atari game that is played as copies the frames of ale-py's vector environment, and renders that one."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import AtariPreprocessing

from actors.environments.contract import AnyEnv
from actors.environments.wrapper_stack import emulator_of, layers
from protocol.transport.packing import Array

SCREEN_HEIGHT, SCREEN_WIDTH = 210, 160  # a few games have a taller screen
FULL_SCREEN = {"img_height": SCREEN_HEIGHT, "img_width": SCREEN_WIDTH, "grayscale": False}
GREY_WEIGHTS = (0.2989, 0.587, 0.114)  # of red, green and blue in the emulator's palette
LIFE_OPTIONS = ("episodic_life", "life_loss_info")  # with either, ale-py would end an episode at a lost life
ENDS_AT_LOST_LIFE = "repertory.episodic_life"  # the key in `metadata` that says that a wrapper would have done so
_SIZE_OPTIONS = ("img_height", "img_width", "grayscale")
_VECTOR_OPTIONS = ("stack_num", "num_threads", "thread_affinity_offset", "autoreset_mode")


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


def is_atari_spec(spec: EnvSpec) -> bool:
    return spec.entry_point in ("ale_py.env:AtariEnv", "ale_py:AtariEnv")


def without_life_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Episodes are whole games, and so are scores. `Environments` gives a lost life the discount of a termination."""
    return {name: value for name, value in kwargs.items() if name not in LIFE_OPTIONS}


def as_atari_copy(
    spec: EnvSpec, kwargs: dict[str, Any], wrappers: Sequence[tuple[Any, dict[str, Any]]]
) -> tuple[EnvSpec, dict[str, Any], dict[str, Any]]:
    """The spec and arguments that build the game as an `AtariCopy`, and the arguments of `ShrunkScreens`."""
    given = without_life_options(spec.kwargs | kwargs)
    size = {name: given.pop(name) for name in _SIZE_OPTIONS if name in given}
    skips = any(wrapper is AtariPreprocessing and own.get("frame_skip") != 1 for wrapper, own in wrappers)
    if skips and "frameskip" not in kwargs:
        given["frameskip"] = 1
    spec = dataclasses.replace(spec, entry_point="actors.environments.atari_copy:AtariCopy", kwargs={})
    return spec, {name: value for name, value in given.items() if name not in _VECTOR_OPTIONS}, size


def preprocessed(env: AnyEnv, size: dict[str, Any]) -> AnyEnv:
    """Shrink the screens of an Atari game, unless its wrappers make frames of their own. Any other `env` is kept."""
    emulator = emulator_of(env)
    if emulator is None:
        return env
    for layer in layers(env):
        if isinstance(layer, AtariPreprocessing):
            emulator.maxpool = emulator.use_fire_reset = False
            emulator.noop_max = 0
            env.metadata = {**env.metadata, ENDS_AT_LOST_LIFE: layer.terminal_on_life_loss}
            layer.terminal_on_life_loss = False
            return env
    space = env.observation_space
    return ShrunkScreens(env, **size) if isinstance(space, spaces.Box) and screens_shape(space.shape) else env
