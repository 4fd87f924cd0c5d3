"""`BatchedEnvironments` for Gymnasium.

Gymnasium spends the step after an episode's end on the reset, and ignores its action. That step's row
is the episode's `last`: the final observation, and nothing else.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from actors.environments.actions import Actions
from actors.environments.copies import Copies
from actors.environments.info_columns import InfoColumns
from actors.environments.masks import Masks
from actors.environments.observations import FrameStack, Observations
from actors.environments.registry import is_atari, make_vector
from protocol.finite import check_finite
from protocol.formats.spaces import Reading
from protocol.messages import Episode
from protocol.settings import EnvSettings
from protocol.task import Situation
from protocol.transport.packing import Array

UNTRIED = Reading()  # flat observations, one action head, and masks from wherever they turn up


class Environments:
    """A Gymnasium vector environment, with its observations encoded and stacked for the policy."""

    situation: Situation

    def __init__(
        self,
        settings: EnvSettings,
        count: int,
        threads: int = 1,
        info_keys: Sequence[str] = (),
        reading: Reading = UNTRIED,
    ) -> None:
        self.count = count
        self._info_keys = info_keys
        self._name = settings.name
        self._history = settings.history
        self.atari = is_atari(settings)
        # ale-py would end the game at a lost life. It plays on, so that scores are for whole games, and `step` gives
        # that row the discount of a termination.
        self._episodic_life = self.atari and bool(settings.kwargs.get("episodic_life"))
        if self._episodic_life:
            settings = replace(settings, kwargs=settings.kwargs | {"episodic_life": False})
        self.vector = make_vector(settings, count, threads)
        self._own_copies = isinstance(self.vector, Copies)
        try:
            self.actions = Actions(self.vector.single_action_space, settings.name, reading)
            self.observations = Observations(self.vector.single_observation_space, settings, reading, self.atari)
        except BaseException:
            self.close()
            raise
        self.masks = Masks(settings.name, self.vector, self.actions, reading)
        self._action_dtype = np.float32 if self.actions.continuous else np.int32

    def reset(self, seed: np.random.SeedSequence) -> None:
        seeds = seed.generate_state(self.count) >> 1  # ale-py takes 31 bits
        given: Any = int(seeds[0])  # other native environments draw for all from one generator
        if self.atari:
            given = seeds.astype(np.int64)
        elif self._own_copies:
            given = seeds.tolist()
        observations, info = self.vector.reset(seed=given)
        self.ended = np.zeros(self.count, np.bool_)  # the situation is an episode's final one
        self.scores = np.zeros(self.count)
        self.lengths = np.zeros(self.count, np.int64)
        self._stack = FrameStack(self._history)
        self._info_columns = InfoColumns(self._name, self._info_keys, self.count)
        if self._episodic_life:
            self._lives = np.array(info["lives"])
        self._observe(observations, info, first=~self.ended, terminated=self.ended)

    def step(self, actions: Array) -> dict[str, Array]:
        """Play the actions, and return each environment's row."""
        before, last = self.situation, self.ended
        observations, reward, terminated, truncated, info = self.vector.step(self.actions.many(actions))
        if self._own_copies:
            last = last | info["broken"]  # a rebuilt copy's episode is truncated at its last good observation
        playing = ~last
        terminated, reward = np.asarray(terminated, np.bool_), np.where(last, 0, reward)
        self.ended = (terminated | np.asarray(truncated, np.bool_)) & playing
        self.scores = self.scores * playing + reward
        self.lengths = (self.lengths + 1) * playing
        with np.errstate(over="ignore"):
            stored_reward = reward.astype(np.float32)
        check_finite(self._name, "a reward", stored_reward, reward)
        self._observe(observations, info, last, terminated)
        continues = playing & ~terminated
        if self._episodic_life:
            continues &= info["lives"] >= self._lives
            self._lives = np.array(info["lives"])
        row = {
            **self.observations.stored(before),
            "action": (actions.T * playing).T.astype(self._action_dtype),
            "reward": stored_reward,
            "discount": continues.astype(np.float32),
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

    def _observe(self, observations: Any, info: dict[str, Any], first: Array, terminated: Array) -> None:
        frames = self.observations.many(observations)
        for name, frame in frames.items():
            check_finite(self._name, f"an {name}", frame)
        self.situation = self._stack.push(frames, self.masks.read(observations, info, terminated), first)

    def render(self) -> Array:
        """The first environment's rendering, [height, width, 3]."""
        pictures: Any = self.vector.render()
        return np.asarray(pictures[0])

    def close(self) -> None:
        self.vector.close()
