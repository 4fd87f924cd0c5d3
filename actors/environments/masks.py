"""Reads an environment's masks of legal actions: from its info, from its observation, or from `action_masks()`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from actors.environments.actions import Actions
from actors.environments.observations import MASK_KEY
from protocol.errors import InputError
from protocol.formats.spaces import MaskSource, Reading
from protocol.transport.packing import Array

METHOD = "action_masks"
SOURCE_NAMES = {"info": f"info[{MASK_KEY!r}]", "observation": f"observation[{MASK_KEY!r}]", "method": f"{METHOD}()"}


class Masks:
    """The masks of a vector environment. While their `source` is unknown, every step is searched for one."""

    def __init__(self, name: str, vector: VectorEnv[Any, Any, Any], actions: Actions, reading: Reading) -> None:
        self.source: MaskSource = reading.masks if actions.mask_size else "none"
        self._name = name
        self._vector = vector
        self._actions = actions
        self._ignores_masks = reading.ignores_masks

    def read(self, observations: Any, info: dict[str, Any], terminated: Array) -> Array | None:
        """The policy's mask, [environments, actions], or None if the environment has none.

        Where a copy gives no mask, as many do at an episode's end, every action is legal.
        """
        if self.source == "unknown":
            self.source = self._find_source(info)
        if self.source in ("none", "unknown"):
            if self._actions.mask_size and not self._ignores_masks and _has_mask(info):
                raise InputError(
                    f"environment {self._name!r} gave {SOURCE_NAMES['info']}, but none in its first steps, so this "
                    "run stores no masks. Start a new run with env.masked = true"
                )
            return None
        masks = np.ones((self._vector.num_envs, self._actions.mask_size), np.bool_)
        for index, given in enumerate(self._given(observations, info, terminated)):
            if given is not None:
                masks[index] = flat_mask(
                    given, self._actions, f"environment {self._name!r}: {SOURCE_NAMES[self.source]}"
                )
        return self._actions.legal(masks)

    def _find_source(self, info: dict[str, Any]) -> MaskSource:
        if _has_mask(info):
            return "info"
        space = self._vector.single_observation_space
        if isinstance(space, spaces.Dict) and MASK_KEY in space.spaces:
            return "observation"
        if self._copies and self._copies[0].has_wrapper_attr(METHOD):
            return "method"
        return "unknown"

    @property
    def _copies(self) -> Sequence[Any]:
        return getattr(self._vector, "envs", ())  # a native vector environment has none

    def _given(self, observations: Any, info: dict[str, Any], terminated: Array) -> list[Any]:
        """Each copy's mask as it gave it, or None."""
        count = self._vector.num_envs
        if self.source == "observation":
            return [_unbatch(observations[MASK_KEY], index) for index in range(count)]
        if self.source == "method":
            # After a termination no mask is needed, and the environment may be unable to compute one.
            copies = zip(self._copies, terminated, strict=True)
            return [None if over else copy.get_wrapper_attr(METHOD)() for copy, over in copies]
        if "copies" in info:
            return [own.get(MASK_KEY) for own in info["copies"]]
        gave = info.get(f"_{MASK_KEY}", np.full(count, MASK_KEY in info))
        return [_unbatch(info[MASK_KEY], index) if gave[index] else None for index in range(count)]


def flat_mask(given: Any, actions: Actions, what: str) -> Array:
    """One environment's mask as bool [mask_size]. `what` names it in an error.

    It may be flat, or have a mask for each head, nested as the action is. Of a stack of masks, the newest counts.
    """
    if isinstance(given, Mapping):  # in the order of the action's parts, whatever its own
        keys = dict.fromkeys(name.split("/")[1] for name in actions.parts if "/" in name)
        by_name = {str(key): value for key, value in given.items()}
        given = [by_name.get(key) for key in keys]
    mask = _concatenated(given)
    if mask.ndim == 2 and mask.shape[1] == actions.mask_size:
        mask = mask[-1]
    if mask.size != actions.mask_size:
        over_heads = f" over the heads {list(actions.sizes)}" if len(actions.sizes) > 1 else ""
        raise InputError(f"{what} has shape {mask.shape}, but there are {actions.mask_size} actions{over_heads}")
    return np.asarray(mask.ravel() != 0)


def _concatenated(given: Any) -> Array:
    if isinstance(given, Mapping):
        given = [given[key] for key in sorted(given)]  # as a Dict space orders its keys
    if isinstance(given, list | tuple) and not all(map(np.isscalar, given)):
        return np.concatenate([np.zeros(0), *(_concatenated(part).ravel() for part in given if part is not None)])
    return np.asarray(given)


def _has_mask(info: dict[str, Any]) -> bool:
    if "copies" in info:
        return any(own.get(MASK_KEY) is not None for own in info["copies"] if own)
    return MASK_KEY in info


def _unbatch(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _unbatch(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_unbatch(part, index) for part in batch)
    return batch[index]
