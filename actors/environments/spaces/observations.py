"""Encodes an environment's observations as frames, each part by its own encoder, and stacks them."""

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from actors.environments.spaces.arrays import MASK_KEY, AtariImage, Flat, Float, Image, image_at
from actors.environments.spaces.precision import wide_parts
from actors.environments.spaces.records import (
    MAX_WIDTH,
    AnySpace,
    Keys,
    is_flattenable,
    key_of,
    leaves,
    name_of,
    part_at,
    parts_of,
    same_value,
    summary_of,
)
from actors.environments.spaces.sets import Padded, has_varying_length, set_encoders
from protocol.errors import InputError
from protocol.finite import check_finite
from protocol.formats.spaces import Reading
from protocol.interfaces.task import Layout, OneHots, Part, Pointer, Situation
from protocol.settings import EnvSettings
from protocol.tables import Field
from protocol.transport.packing import Array

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
PRIVILEGED = "privileged"  # the column of the vector that only a critic sees, and the prefix of its other parts
BLANK = Part(Field("float32", (1,)), "vector")
Encoder = Flat | Image | Padded


def _check_finite(name: str, values: Array) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"{name} holds {values[~np.isfinite(values)][0]}, which is not a finite {values.dtype}")


def privileged_keys(settings: EnvSettings, space: AnySpace) -> tuple[str, ...]:
    """`env.privileged`, whose `auto` follows Isaac Lab."""
    if settings.privileged != "auto":
        return settings.privileged
    return ("critic",) if {"policy", "critic"} <= parts_of(space).keys() else ()


def is_under(keys: Keys, named: Iterable[str]) -> bool:
    """Whether one of these keys of a setting names this part, or a Dict around it."""
    return any(f"{key_of(keys)}/".startswith(f"{key}/") for key in named)


class Observations:
    """An observation space as images, sets, texts and a vector, and as those that only a critic may see.

    `parts` has the names of `Task.all_parts`: "observation" is the vector, or without one the first image. Without
    either it is `blank`, and has no encoder.
    """

    def __init__(self, space: AnySpace, settings: EnvSettings, reading: Reading, atari: bool = False) -> None:
        self._settings = settings
        self._reading = reading
        self._atari = atari
        self._sets = {one.name: one for one in reading.sets or ()}
        parts = dict(leaves(space))
        self._any_keys = next(iter(parts), ())
        self._only_text = all(isinstance(part, spaces.Text) for part in parts.values())
        self._precise = {keys for keys in parts if name_of("observation", keys) in (reading.float64_parts or ())}
        if reading.float64_parts is None:
            self._precise = set(wide_parts(space))
        picked = next((one for one in self._sets.values() if one.role == "picked"), None)
        self.pointer = Pointer(_set_column(picked.name), picked.before, picked.after) if picked else None
        self.encoders: dict[str, Encoder] = {}
        self.sources: dict[str, dict[str, AnySpace]] = {}  # the parts that each encoder takes, by name
        self._unreadable: dict[Keys, AnySpace] = {}
        self._taken: list[Keys] = []

        hidden = {keys: part for keys, part in parts.items() if is_under(keys, privileged_keys(settings, space))}
        # A pointer's mask stays out of the vector, or the networks would fit only one number of rows.
        seen = {
            keys: part
            for keys, part in parts.items()
            if keys not in hidden and not (picked and keys[:1] == (MASK_KEY,))
        }
        self._add(seen, "observation")
        if not (self.encoders or reading.sets is None):
            raise InputError(
                f"environment {settings.name!r}: its observation space, {summary_of(space)}, has no part that a "
                "policy can take"
            )
        self.blank = "observation" not in self.encoders
        self.parts = {"observation": BLANK} | {name: encoder.part for name, encoder in self.encoders.items()}
        self.layout: Layout = {}
        if isinstance(space, spaces.Dict) and len(self.parts) == 1 and self.parts["observation"].kind == "vector":
            boxes = {
                keys[0]: part.shape for keys, part in seen.items() if len(keys) == 1 and isinstance(part, spaces.Box)
            }
            self.layout = {str(key): shape for key, shape in boxes.items()} if len(boxes) == len(seen) else {}
        if reading.privileged:
            self._add(hidden, PRIVILEGED)
            self.parts |= {
                name: replace(one.part, privileged=True)
                for name, one in self.encoders.items()
                if name not in self.parts
            }

        self.hidden = {name_of("observation", keys) for keys in hidden}
        left_out = self._unreadable | ({} if reading.privileged else hidden)
        self.left_out = {name_of("observation", keys): part for keys, part in left_out.items()}
        self._first: dict[Keys, Any] = {}  # the first value of each part that must stay constant
        vector = self.encoders.get("observation")
        self.one_hots: OneHots | None = None
        if isinstance(vector, Flat) and max(vector.sizes, default=1) > 1:
            self.one_hots = OneHots(vector.sizes, "float64" if vector.frame.dtype == "float64" else "float32")
        self.indexed = self.one_hots if reading.indexed else None

    def _add(self, parts: dict[Keys, AnySpace], main: str) -> None:
        """Add the encoders of these parts, under columns that start with `main`."""
        settings, reading = self._settings, self._reading
        vector: dict[Keys, AnySpace] = {}
        others: list[tuple[str, Encoder, Keys]] = []
        for keys, part in parts.items():
            name = name_of("observation", keys)
            image = image_at(keys, part, settings.channels, "float64" if keys in self._precise else "float32")
            if name in self._sets:
                for suffix, encoder in set_encoders(settings, keys, part, self._sets[name]).items():
                    others.append((main + _set_column(name).removeprefix("observation") + suffix, encoder, keys))
            elif reading.sets is None and has_varying_length(part):
                continue  # until the trial has shown how to read it
            elif self._atari and isinstance(part, spaces.Box):
                others.append((name_of(main, keys), AtariImage(part), keys))
            elif image and (not reading.flat or (not keys and len(part.shape or ()) < 4)):
                others.append((name_of(main, keys), image, keys))
            elif not is_flattenable(part) or (isinstance(part, spaces.Text) and not (reading.flat or self._only_text)):
                self._unreadable[keys] = part
            else:
                vector[keys] = part
        if (width := sum(map(spaces.flatdim, vector.values()))) > MAX_WIDTH:
            raise InputError(
                f"environment {settings.name!r}: its observation flattens to {width:,} values, and the limit is "
                f"{MAX_WIDTH:,}. A Discrete(n) counts as n: give a large one as a MultiDiscrete or a Box"
            )
        if vector:
            dtype: Float = "float64" if self._precise & vector.keys() else "float32"
            self.encoders[main] = Flat(vector, dtype)
            self.sources[main] = {name_of("observation", keys): part for keys, part in vector.items()}
        for column, other, keys in others:
            column = main if isinstance(other, Image) and main not in self.encoders else column
            self.encoders[column] = other
            self.sources[column] = {name_of("observation", keys): parts[keys]}
        self._taken += [keys for keys in parts if keys not in self._unreadable]

    def many(self, observations: Any) -> dict[str, Array]:
        """Encode a vector environment's batch."""
        self._check_constant(observations)
        frames = {name: encoder.many(observations) for name, encoder in self.encoders.items()}
        return _with_blank(frames, len(part_at(observations, self._any_keys))) if self.blank else frames

    def finite(self, observations: Any) -> dict[str, Array]:
        """As `many`, but raises NotFiniteError for NaN and infinity."""
        frames = self.many(observations)
        for name, frame in frames.items():
            check_finite(self._settings.name, f"an {name.replace(PRIVILEGED, 'observation for the critic')}", frame)
        return frames

    def _check_constant(self, observations: Any) -> None:
        """Refuse a part that no network takes, once it varies. A constant part tells the agent nothing."""
        if not self._reading.refuses_varying:
            return
        for keys, space in self._unreadable.items():
            for value in part_at(observations, keys):
                if keys not in self._first:
                    self._first[keys] = deepcopy(value)
                elif same_value(value, self._first[keys]):
                    continue
                elif not isinstance(value, str):
                    raise self._varies(keys, space, "no network can take it. Give it as a Discrete or a Box")
                elif self._reading.sets is not None:
                    cure = f'Start a run with env.sets = {{ "{key_of(keys)}" = "words" }}'
                    raise self._varies(keys, space, f"this run leaves it out. {cure}")

    def _varies(self, keys: Keys, space: AnySpace, consequence: str) -> InputError:
        return InputError(
            f"environment {self._settings.name!r}: {name_of('observation', keys)} ({summary_of(space)}) varies, and "
            f"{consequence}. If the agent does not need it, drop it, as with "
            'env.wrappers = [{ name = "FilterObservation", kwargs = { filter_keys = [...] } }]'
        )

    def one(self, observation: Any) -> dict[str, Array]:
        """Encode a single environment's observation, as a batch of one. Refuses NaN and infinity."""
        self.check_present(observation)
        with np.errstate(over="ignore"):
            frames = {name: encoder.one(observation) for name, encoder in self.encoders.items()}
        for name, frame in frames.items():
            _check_finite(name, frame)
        return _with_blank(frames, 1) if self.blank else frames

    def check_present(self, observation: Any) -> None:
        """Refuse a part that is missing, or is not finite before a cast to integers would hide that."""
        for keys in self._taken:
            name = name_of("observation", keys)
            try:
                value = part_at(observation, keys)
            except (LookupError, TypeError):
                wrappers = ", ".join(one if isinstance(one, str) else one.name for one in self._settings.wrappers)
                wrapped = f". The run played behind env.wrappers: {wrappers}" if wrappers else ""
                raise InputError(f"the observation has no {name}{wrapped}") from None
            with suppress(ValueError):  # a value of a OneOf is no array
                value = np.asarray(value)
            if isinstance(value, np.ndarray):
                _check_finite(name, value)


def _set_column(name: str) -> str:
    """The main column is for a vector or an image, also where a set is the whole observation."""
    return "observation/items" if name == "observation" else name


def _with_blank(frames: dict[str, Array], count: int) -> dict[str, Array]:
    return {"observation": np.zeros((count, 1), np.float32)} | frames


class FrameStack:
    """The last frames of each environment, oldest first. An episode's first frame fills its stack."""

    def __init__(self, history: int) -> None:
        self._history = history
        self._stacks: dict[str, Array] = {}

    def push(self, frames: dict[str, Array], legal: Array | None, first: Array) -> Situation:
        """Add the newest frames, [environments, *frame] by name, and return the policy's input."""
        stacks = {name: self._push(name, frame[:, None], first) for name, frame in frames.items()}
        return Situation(stacks.pop("observation"), legal, first, parts=stacks)

    def restart(self, situation: Situation, frames: dict[str, Array], legal: Array | None, first: Array) -> Situation:
        """The newest `situation`, but with the first `frames` of new episodes where `first` is True."""
        stacks = {name: stack.copy() for name, stack in situation.frames.items()}
        for name, stack in stacks.items():
            stack[first] = frames[name][first, None]
        self._stacks = dict(stacks)
        if legal is not None and situation.legal is not None:
            legal = np.where(first[:, None], legal, situation.legal)
        return Situation(stacks.pop("observation"), legal, situation.first | first, parts=stacks)

    def _push(self, name: str, newest: Array, first: Array) -> Array:
        if self._history == 1:
            return newest
        if name in self._stacks:
            stack = np.concatenate([_with_rows_of(newest, self._stacks[name][:, 1:]), newest], axis=1)
            stack[first] = newest[first]
        else:
            stack = newest.repeat(self._history, axis=1)
        self._stacks[name] = stack
        return stack


def _with_rows_of(newest: Array, earlier: Array) -> Array:
    """Pad or cut earlier frames, as a loaded agent's sets may change their size."""
    rows = newest.shape[2]
    if earlier.shape[2] == rows:
        return earlier
    fitted = np.zeros((*earlier.shape[:2], *newest.shape[2:]), newest.dtype)
    fitted[:, :, : earlier.shape[2]] = earlier[:, :, :rows]
    return fitted
