"""`Repertory/Outside-v0`: declares the spaces of a task that only the user's own actor processes can play."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NoReturn

import gymnasium
import msgspec
import numpy as np
from gymnasium import spaces
from msgspec import Meta

from protocol.errors import InputError

ID = "Repertory/Outside-v0"
MAX_VALUES = 2**24
_Size = Annotated[int, Meta(ge=1, le=MAX_VALUES)]
_Shape = Annotated[tuple[_Size, ...], Meta(min_length=1, max_length=3)]


class _Declared(msgspec.Struct, forbid_unknown_fields=True):
    """The `env.kwargs` that this environment takes."""

    observation: _Shape | Annotated[dict[str, _Shape], Meta(min_length=1)]
    actions: _Size | _Shape  # the number of discrete actions, or the shape of a Box from -1 to 1
    dtype: Literal["float32", "uint8", "bool"] = "float32"
    masked: bool = False


class Outside(gymnasium.Env[Any, Any]):
    def __init__(self, **kwargs: Any) -> None:
        try:
            declared = msgspec.convert(kwargs, _Declared)
        except msgspec.ValidationError as error:
            raise InputError(f"env.kwargs of {ID}: {error}") from None
        observation = declared.observation
        actions = declared.actions
        self.observation_space = (
            spaces.Dict({name: _box(shape, "float32") for name, shape in observation.items()})
            if isinstance(observation, Mapping)
            else _box(observation, declared.dtype)
        )
        self.action_space = spaces.Discrete(actions) if isinstance(actions, int) else _box(actions, "float32")
        self._info = {"action_mask": np.ones(actions, np.bool_)} if declared.masked and isinstance(actions, int) else {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Return an arbitrary observation, so that its dtype and shape can be inspected."""
        self.observation_space.seed(0)
        return self.observation_space.sample(), self._info

    def step(self, action: Any) -> NoReturn:
        raise InputError(f"{ID} only declares spaces. Nothing but your own actors can play it")


def _box(shape: Sequence[int], dtype: str) -> spaces.Box:
    if math.prod(shape) > MAX_VALUES:
        raise InputError(f"env.kwargs of {ID}: the shape {list(shape)} is past the limit of {MAX_VALUES:,} values")
    low, high = {"float32": (-1, 1), "uint8": (0, 255), "bool": (0, 1)}[dtype]
    return spaces.Box(low, high, shape, np.dtype(dtype).type)
