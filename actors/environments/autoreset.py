"""Gives the three autoreset modes of a simulator one form: `step` ends episodes, and `restart` begins others."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper

from actors.environments.arrays import MODE, overwrite
from actors.environments.contract import (
    AnyVectorEnv,
    ContractError,
    checked_batch,
    checked_reset,
    checked_step,
    refusing_breaches,
    stack_observations,
)
from actors.environments.spaces.arrays import MASK_KEY
from actors.environments.spaces.records import Keys, leaves, nested, part_at, same_value
from actors.environments.stagger import Stagger
from actors.environments.wrapper_stack import attribute_of
from protocol.transport.packing import Array

FINAL_KEYS = ("final_obs", "final_observation")  # Gymnasium's name in `info`, and that of its versions before 1.0
STEP_COUNTER = "episode_length_buf"  # Isaac Lab's and legged_gym's count of each episode's steps, which may be written


class Restart(NamedTuple):
    """New episodes. `observations` and `info` are batches, which count only where `copies` is True."""

    copies: Array
    observations: Any
    info: dict[str, Any]


class Simulator(VectorWrapper):
    """A vector environment of numpy arrays, with checked results. `name` is its id, for messages.

    Where `step` ends an episode it gives the final observation and info, in any mode. Call `restart` after each step:
    an ended copy that it leaves out spends the next step on its reset.
    """

    def __init__(self, name: str, env: AnyVectorEnv) -> None:
        super().__init__(env)
        self._name = name
        self._mode = env.metadata[MODE]
        self._mode_is_assumed = not attribute_of(env, "declares_mode")
        self._resets_some = True  # until it is seen to ignore a `reset_mask`

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._observations, self._info = checked_reset(self._name, self.env, seed)
        none = np.zeros(self.num_envs, np.bool_)
        self._ended = self._truncated = self._cut = self._shortened = self._awaits_reset = none
        self.unscored = none  # the episodes that the last step ended early, only to stagger them
        self.lacks_mask = none  # the copies for whose final observation the last step gave no mask
        self._stagger: Stagger | None = None
        return self._observations, self._info

    def stagger(self, limit: int | None) -> None:
        """Spread out the episodes that `reset` has just begun. `limit` is their time limit, if that is declared."""
        self._stagger = Stagger(self.num_envs, limit)
        if limit and (counter := attribute_of(self.env, STEP_COUNTER)) is not None:
            steps_left = self._stagger.take_over()
            self._shortened = steps_left > 0
            overwrite(counter, (limit - steps_left) * self._shortened)
            self._stagger = None

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        before = self._observations
        observations, reward, terminated, truncated, info = checked_step(self._name, self.env, actions)
        self._observations, self._info = observations, info
        with refusing_breaches(self._name):
            if self._mode_is_assumed:
                self._check_assumed_mode(reward, terminated, truncated)
            playing = ~self._awaits_reset
            self._ended, self._truncated = (terminated | truncated) & playing, truncated
            self.lacks_mask = np.zeros_like(playing)
            if self._mode is AutoresetMode.SAME_STEP and self._ended.any():
                observations, info = self._final_observations(before), self._final_info()
        self._awaits_reset = self._ended & (self._mode is AutoresetMode.NEXT_STEP)
        self._cut = np.zeros_like(playing)
        if self._stagger and self._resets_some:
            self._cut = self._stagger.cut(playing, self._ended)
        self.unscored = self._cut | (self._shortened & truncated)
        self._shortened = self._shortened & ~self._ended
        return observations, reward, terminated, truncated | self._cut, info

    def restart(self) -> Restart | None:
        """Begin the episodes that follow those which the last step ended, unless the next step does so."""
        copies = self._cut | (self._ended & ~self._awaits_reset)
        if not copies.any():
            return None
        if self._mode is AutoresetMode.DISABLED:
            observations, self._info = checked_reset(self._name, self.env, options={"reset_mask": copies.copy()})
            self._observations = self._chosen(copies, observations, self._observations)
        elif self._cut.any() and not self._reset_cut_copies():
            self._resets_some = False
            copies = np.ones_like(copies)
            self._awaits_reset = ~copies
            self._observations, self._info = checked_reset(self._name, self.env)
        return Restart(copies, self._observations, self._info)

    def _reset_cut_copies(self) -> bool:
        """Returns False if the simulator cannot reset only some copies, which Gymnasium leaves optional here."""
        try:
            observations, info = checked_reset(self._name, self.env, options={"reset_mask": self._cut.copy()})
        except Exception:  # it may refuse the option in any way. A real fault comes again in the full reset
            return False
        if not same_value(self._chosen(self._cut, observations, self._observations), observations):
            return False
        self._observations, self._info = observations, _merged(self._info, info, self._cut)
        return True

    def _check_assumed_mode(self, reward: Array, terminated: Array, truncated: Array) -> None:
        if any(key in self._info for key in FINAL_KEYS):
            self._mode, self._mode_is_assumed = AutoresetMode.SAME_STEP, False
            return
        if self._mode is AutoresetMode.NEXT_STEP:
            contradicted = self._awaits_reset & ((reward != 0) | terminated | truncated)
        else:
            contradicted = self._truncated & truncated
        if contradicted.any():
            raise ContractError(
                f"declares no autoreset mode, and the step after an episode's end does not suit {self._mode.name}. "
                f"Set its metadata[{MODE!r}] to one of gymnasium.vector.AutoresetMode: SAME_STEP if the step that ends "
                "an episode returns the next one's first observation"
            )

    def _final_observations(self, before: Any) -> Any:
        """Where none is given, a time limit bootstraps from the observation `before` the step, as in rl_games."""
        space, ended = self.single_observation_space, self._ended
        key = next((key for key in FINAL_KEYS if self._info.get(key) is not None), None)
        observations = self._chosen(ended, before, self._observations)
        if key is None:
            return observations
        final = self._info[key]
        given = ended & self._info.get(f"_{key}", True)
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):  # an entry for each copy
            given = given & [one is not None for one in final]
            if not given.any():
                return observations
            final = stack_observations(space, [final[index] for index in np.flatnonzero(given)])
        else:
            count = len(part_at(final, next(iter(leaves(space)))[0]))
            final = checked_batch(space, final, count if count == given.sum() else self.num_envs)

        def with_final(keys: Keys, _: Any) -> Any:
            part = part_at(final, keys)
            rows = np.arange(self.num_envs) if len(part) == self.num_envs else given.cumsum() - 1
            spread = part[rows] if isinstance(part, np.ndarray) else [part[row] for row in rows]
            return _where(given, spread, part_at(observations, keys))

        return nested(space, with_final)

    def _final_info(self) -> dict[str, Any]:
        final = self._info.get("final_info", {})
        if not isinstance(final, Mapping):  # a dict for each copy
            each, final = final, {}
            for index in np.flatnonzero(self._ended).tolist():
                final = self._add_info(final, each[index] or {}, index)
        self.lacks_mask = self._ended & (MASK_KEY not in final)
        return _merged(self._info, final, self._ended)

    def _chosen(self, copies: Array, ours: Any, others: Any) -> Any:
        """A batch of observations that has `ours` for `copies`, and `others` for the rest."""
        space = self.single_observation_space
        return nested(space, lambda keys, _: _where(copies, part_at(ours, keys), part_at(others, keys)))


def _where(copies: Array, ours: Any, others: Any) -> Any:
    if isinstance(ours, np.ndarray):
        return np.where(copies.reshape(-1, *[1] * (ours.ndim - 1)), ours, others)
    return tuple(one if chosen else other for chosen, one, other in zip(copies, ours, others, strict=True))


def _merged(info: Mapping[str, Any], newer: Mapping[str, Any], copies: Array) -> dict[str, Any]:
    """`info`, with what `newer` gives for `copies`. In both, `_KEY` says which copies gave KEY, if not all did."""
    merged = dict(info)
    for key, values in newer.items():
        if str(key).startswith("_"):
            continue
        given = copies & newer.get(f"_{key}", True)
        if isinstance(values, Mapping):
            merged[key] = _merged(info.get(key, {}), values, given)
        elif isinstance(values, np.ndarray) and values.shape[:1] == copies.shape:
            merged[key] = _where(given, values, info.get(key, values))
        else:
            continue
        merged[f"_{key}"] = given | info.get(f"_{key}", key in info)
    return merged
