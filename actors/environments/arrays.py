"""Converts between numpy and the arrays of a batched simulator: torch's, or those of any library that has DLPack."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from actors.environments.contract import RESET_FORM, STEP_FORM, ContractError, checked_result
from actors.environments.wrapper_stack import attribute_of
from protocol.transport.packing import Array

MODE = "autoreset_mode"


def mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """`value` with each of its parts converted, through any nesting of mappings, tuples and lists."""
    if isinstance(value, Mapping):
        return {key: mapped(convert, part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [mapped(convert, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return convert(value)


def to_numpy(value: Any) -> Any:
    """`value` with numpy copies of its arrays. A simulator may overwrite its own at the next call."""
    return mapped(_numpy_copy, value)


def _numpy_copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        copy = value.copy()
        if copy.dtype == object and copy.ndim == 1:
            for index in range(len(copy)):
                if copy[index] is not None:
                    copy[index] = to_numpy(copy[index])
        return copy
    if not hasattr(value, "__dlpack__"):
        return value
    import torch  # which a process that only steps numpy environments does without

    tensor = value.detach() if isinstance(value, torch.Tensor) else torch.utils.dlpack.from_dlpack(value)
    return tensor.to("cpu", torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype, copy=True).numpy()


def in_kind(example: Any, array: Array) -> Any:
    """`array` in the library of `example`, and on its device."""
    if hasattr(example, "__array_namespace__"):
        return example.__array_namespace__().asarray(array, device=example.device)
    torch = sys.modules.get("torch")
    return torch.from_numpy(array).to(example.device) if torch and isinstance(example, torch.Tensor) else array


def overwrite(own: Any, values: Array) -> None:
    """Change a simulator's array in place. It may be a tensor that torch's inference mode has made."""
    torch = sys.modules.get("torch")
    with torch.inference_mode() if torch else nullcontext():
        own[:] = in_kind(own, values)


class NumpyArrays(VectorEnv[Any, Any, Any]):
    """A simulator as a vector environment of numpy arrays. It gets its actions in the kind of its observations.

    The simulator needs no base class. One that has none of Gymnasium's for vectors, and declares no autoreset mode, is
    taken to reset in the same step, as Isaac Lab's do.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.num_envs = int(attribute_of(env, "num_envs"))
        self.single_observation_space = attribute_of(env, "single_observation_space")
        self.single_action_space = attribute_of(env, "single_action_space")
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.render_mode = getattr(env, "render_mode", None)
        self.metadata = dict(getattr(env, "metadata", None) or {})
        declared = self.metadata.get(MODE) or attribute_of(env, MODE)
        self.declares_mode = declared is not None
        usual = AutoresetMode.NEXT_STEP if isinstance(env, VectorEnv) else AutoresetMode.SAME_STEP
        self.metadata[MODE] = _as_mode(declared) if self.declares_mode else usual
        self._in_kind: Callable[[Array], Any] = np.asarray

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options is None:
            observations, info = checked_result(self.env.reset(seed=seed), 2, RESET_FORM)
            parts: list[Any] = []
            mapped(parts.append, observations)
            self._in_kind = partial(in_kind, next((part for part in parts if hasattr(part, "__dlpack__")), None))
        else:  # a `reset_mask` stays numpy, as Gymnasium's API has it
            observations, info = checked_result(self.env.reset(options=options), 2, RESET_FORM)
        return to_numpy(observations), to_numpy(info)

    def step(self, actions: Any) -> Any:
        return to_numpy(checked_result(self.env.step(mapped(self._in_kind, actions)), 5, STEP_FORM))

    def render(self) -> tuple[Any, ...]:
        pictures = to_numpy(self.env.render())
        return (pictures,) if isinstance(pictures, np.ndarray) and pictures.ndim == 3 else tuple(pictures)

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _as_mode(declared: Any) -> AutoresetMode:
    """Takes a mode, or its name or value as text."""
    text = str(getattr(declared, "name", declared))
    for mode in AutoresetMode:
        if text.replace("_", "").replace("-", "").lower() == mode.value.lower():
            return mode
    raise ContractError(f"declares the {MODE} {declared!r}. Use one of gymnasium.vector.AutoresetMode")
