"""`BatchedEnvironments` for Gymnasium.

Gymnasium spends the step after an episode's end on the reset, and ignores its action. That step's row
is the episode's `last`: the final observation, and nothing else.
"""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from actors.environments.actions import actions_for
from actors.environments.builtin import outside
from actors.environments.info_columns import InfoColumns
from actors.environments.observations import AtariImage, Encoder, FrameStack, encoder_for
from actors.environments.registry import is_atari, make_vector
from protocol.errors import InputError
from protocol.finite import NotFiniteError, check_finite
from protocol.messages import Episode
from protocol.settings import EnvSettings
from protocol.task import Situation, Task
from protocol.transport.packing import Array, stored_bytes


class Environments:
    """A Gymnasium vector environment, with its observations encoded and stacked for the policy."""

    situation: Situation

    def __init__(self, settings: EnvSettings, count: int, threads: int = 1, info_keys: Sequence[str] = ()) -> None:
        self.count = count
        self._info_keys = info_keys
        self._name = settings.name
        self._history = settings.history
        self._vector = make_vector(settings, count, threads)
        self.actions = actions_for(self._vector.single_action_space, settings.name)
        observations = self._vector.single_observation_space
        self._atari = is_atari(settings)
        self.encoder: Encoder = (
            AtariImage(observations)
            if self._atari and isinstance(observations, spaces.Box)
            else encoder_for(observations, settings.channels)
        )

    def reset(self, seed: np.random.SeedSequence) -> None:
        seeds = seed.generate_state(self.count) >> 1  # ale-py takes 31 bits
        given: Any = int(seeds[0])  # other native environments draw for all from one generator
        if self._atari or isinstance(self._vector, gymnasium.vector.SyncVectorEnv):
            given = seeds.astype(np.int64) if self._atari else seeds.tolist()
        observations, info = self._vector.reset(seed=given)
        self.masked = "action_mask" in info and not self.actions.continuous
        self.ended = np.zeros(self.count, np.bool_)  # the situation is an episode's final one
        self.scores, self.lengths = np.zeros(self.count), np.zeros(self.count, np.int64)
        self._stack = FrameStack(self._history)
        self._info_columns = InfoColumns(self._name, self._info_keys, self.count)
        self._observe(observations, info, first=~self.ended)

    def step(self, actions: Array) -> dict[str, Array]:
        """Play the actions, and return each environment's row."""
        before, last = self.situation, self.ended
        observations, reward, terminated, truncated, info = self._vector.step(self.actions.many(actions))
        playing = ~last
        terminated, reward = np.asarray(terminated, np.bool_), np.where(last, 0, reward)
        self.ended = (terminated | np.asarray(truncated, np.bool_)) & playing
        self.scores = self.scores * playing + reward
        self.lengths = (self.lengths + 1) * playing
        with np.errstate(over="ignore"):
            stored_reward = reward.astype(np.float32)
        check_finite(self._name, "a reward", stored_reward, reward)
        self._observe(observations, info, first=last)
        row = {
            "observation": before.observation[:, -1],
            "action": (actions.T * playing).T.astype(np.float32 if self.actions.continuous else np.int32),
            "reward": stored_reward,
            "discount": (playing & ~terminated).astype(np.float32),
            "last": last,
            **self._info_columns.take(info, playing),
        }
        if before.legal is not None:
            row["legal"] = before.legal
        return row

    def random_actions(self, random: np.random.Generator) -> Array:
        return self.actions.random(self.situation, random)

    def episodes(self) -> list[Episode]:
        """The results of the episodes that the last step ended."""
        ended = np.flatnonzero(self.ended)
        return list(map(Episode, self.scores[ended].tolist(), self.lengths[ended].tolist(), self.statistics(ended)))

    def statistics(self, which: Array) -> list[dict[str, float]]:
        return self._info_columns.statistics(which, self.lengths)

    def _observe(self, observations: Any, info: dict[str, Any], first: Array) -> None:
        legal = self._legal(info) if self.masked else None
        frames = self.encoder.many(observations)
        check_finite(self._name, "an observation", frames)
        self.situation = Situation(self._stack.push(frames, first), legal, first)

    def _legal(self, info: dict[str, Any]) -> Array:
        """Where an environment gives no mask, as many do at an episode's end, every action is legal."""
        legal = np.ones((self.count, self.actions.count), np.bool_)
        if "action_mask" in info:
            given = info.get("_action_mask", np.ones(self.count, np.bool_))
            masks = np.array(list(info["action_mask"][given]))
            if masks.shape[1:] != (self.actions.count,):
                raise InputError(
                    f"environment {self._name!r}: info['action_mask'] has shape {masks.shape[1:]}, "
                    f"but there are {self.actions.count} actions"
                )
            legal[given] = masks != 0
        return legal

    def render(self) -> Array:
        """The first environment's rendering, [height, width, 3]."""
        pictures: Any = self._vector.render()
        return np.asarray(pictures[0])

    def close(self) -> None:
        self._vector.close()


def describe(settings: EnvSettings, steps: int = 20) -> Task:
    """Try the environment, and refuse it if it is not supported."""
    try:
        environments = Environments(settings, 1)
    except gymnasium.error.Error as error:
        raise InputError(f"environment {settings.name!r}: {error}") from None
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise InputError(f"environment {settings.name!r} does not take these env.kwargs: {error}") from None
    with closing(environments):
        try:
            frames = _first_frames(environments, 0 if settings.name == outside.ID else steps)
        except NotFiniteError as error:
            raise InputError(str(error)) from None
    return Task(
        name=settings.name,
        frame=environments.encoder.frame,
        history=settings.history,
        scale=environments.encoder.scale,
        actions=environments.actions.count,
        continuous=environments.actions.continuous,
        action_shape=environments.actions.shape,
        layout=environments.encoder.layout,
        outside=settings.name == outside.ID,
        masked=environments.masked,
        stored_frame_bytes=stored_bytes(frames),
    )


def _first_frames(environments: Environments, steps: int) -> Array:
    environments.reset(np.random.SeedSequence(0))
    random, frames = np.random.default_rng(0), [environments.situation.observation[0, -1]]
    for _ in range(steps):
        environments.step(environments.random_actions(random))
        frames.append(environments.situation.observation[0, -1])
    return np.array(frames)
