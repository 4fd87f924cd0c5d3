"""Checks what a client gives in a STEP, and turns it into what a policy takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from actors.environments.contract import ContractError, stack_observations
from actors.environments.masks import flat_mask
from actors.environments.spaces.arrays import MASK_KEY
from actors.environments.spaces.records import from_record, nested, part_at
from actors.environments.trial import adapters
from protocol.errors import InputError
from protocol.formats.spaces import Spaces
from protocol.messages import Step
from protocol.settings import EnvSettings
from protocol.transport.packing import Array, Column
from protocol.transport.values import joined

# A larger reward or observed value could overflow in a network, and so end the learning of every client.
MAX_MAGNITUDE = 1e15


@dataclass(frozen=True, slots=True)
class Seen:
    """One observation, as a batch of one."""

    frames: dict[str, Array]  # under the names of `Task.frames`
    legal: Array | None


class StepReader:
    """Reads the steps of one task. Whatever is wrong with one is an InputError."""

    def __init__(self, settings: EnvSettings, spaces: Spaces) -> None:
        self._space = from_record(spaces.observation)
        self._observations, self.actions = adapters(settings, spaces)
        self._mask_source = spaces.reading.masks
        self._needs_masks = spaces.always_masked

    def read(self, request: Step, arrays: dict[str, Column]) -> Seen | None:
        """The request's observation, or None for an episode that ends without one."""
        observation = joined(request.observation, "observation", arrays)
        mask = joined(request.action_mask, MASK_KEY, arrays)
        if arrays:
            raise InputError(f"the array {min(arrays)!r} belongs to no nil in `observation` or `{MASK_KEY}`")
        if abs(request.reward) > MAX_MAGNITUDE:
            raise InputError(f"the reward is {request.reward:g}, past the limit of {MAX_MAGNITUDE:g}")
        if request.reward and not request.step:
            raise InputError("step 0 starts an episode, so it has no reward")
        if observation is None:
            if request.end in ("truncated", "failed") and not request.reward:
                return None
            raise InputError("the observation is missing")
        return Seen(self._frames(observation), self._legal(observation, mask, bool(request.end)))

    def _frames(self, observation: Any) -> dict[str, Array]:
        try:
            batch = stack_observations(self._space, [observation])
            frames = self._observations.one(nested(self._space, lambda keys, _: part_at(batch, keys)[0]))
        except ContractError as error:
            raise InputError(f"the client {error}") from None
        except InputError:
            raise
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:  # a Text or a OneOf
            raise InputError(f"the observation does not fit its space: {error!r:.200}") from None
        for name, frame in frames.items():
            if frame.dtype.kind == "f" and (peak := np.abs(frame).max()) > MAX_MAGNITUDE:
                raise InputError(f"{name} holds a value of size {peak:g}, past the limit of {MAX_MAGNITUDE:g}")
        return frames

    def _legal(self, observation: Any, mask: Any, final: bool) -> Array | None:
        if self._mask_source == "none":
            if mask is not None:
                raise InputError(f"this run stores no masks, so it takes no {MASK_KEY}. Start one that is `masked`")
            return None
        if mask is None and self._mask_source == "observation":
            mask = observation[MASK_KEY]
        if mask is None:
            if self._needs_masks and not final:
                raise InputError(f"this run has masks, so each step needs its {MASK_KEY}")
            mask = np.ones(self.actions.mask_size, np.bool_)
        try:
            legal = self.actions.legal(flat_mask(_numbers(mask), self.actions, MASK_KEY)[None])
        except TypeError:
            raise InputError(f"{MASK_KEY} must hold numbers or booleans") from None
        if not (final or legal.any()):
            raise InputError(f"{MASK_KEY} allows no action")
        return legal


def _numbers(mask: Any) -> Any:
    """`mask`, or a TypeError if it holds anything else. Text would count as legal, since it differs from 0."""
    if isinstance(mask, dict | tuple):
        for part in mask.values() if isinstance(mask, dict) else mask:
            _numbers(part)
    elif not (mask is None or isinstance(mask, int | float | np.ndarray)):
        raise TypeError
    return mask
