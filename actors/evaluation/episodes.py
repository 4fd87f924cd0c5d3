"""Plays fresh episodes with one policy, and summarises their returns."""

from collections.abc import Sequence

import numpy as np
import torch

from actors.environments.batched import BatchedEnvironments
from protocol.algorithm import Policy
from protocol.formats.metrics import prefix_collisions
from protocol.lifecycle import building
from protocol.meters import mean_statistics
from protocol.settings import EvaluationSettings, Settings

MAX_ENVIRONMENTS = 100
# These keys mark the result of a match or of a multi-task run, so an environment's statistics must not use them.
OTHER_RESULT_KEYS = ("elo", "elo_interval", "against", "tasks")


def copies_for(run: Settings, episodes: int) -> int:
    """How many copies of the environment play an evaluation. A user who can afford few sets `actors.environments`."""
    return min(episodes, run.actors.environments, MAX_ENVIRONMENTS)


class Evaluation:
    """Plays `episodes` episodes, in rounds of one episode per environment. Call `step` until `done`.

    Counting the first episodes to finish instead would bias the result towards short ones.
    """

    def __init__(
        self,
        environments: BatchedEnvironments,
        policy: Policy,
        settings: EvaluationSettings,
        episodes: int,
        seed: np.random.SeedSequence,
    ) -> None:
        self.scores: list[float] = []
        self.lengths: list[int] = []
        self._statistics: list[dict[str, float]] = []
        self.cut_off = 0  # episodes that reached the step limit
        self._environments = environments
        self._policy = policy
        self._settings = settings
        self._episodes = episodes
        self._seed = seed
        self._random = np.random.default_rng(seed)
        self._playing = np.zeros(environments.count, np.bool_)  # True where this round's episode is under way

    @property
    def done(self) -> bool:
        return len(self.scores) == self._episodes

    def step(self) -> None:
        """Step every environment once, after starting a new round if the previous one is over."""
        environments = self._environments
        if not self._playing.any():
            with building():  # many simulators start on their first reset
                environments.reset(self._seed.spawn(1)[0])
            self._playing = np.arange(environments.count) < self._episodes - len(self.scores)
        situation = environments.situation
        with torch.inference_mode():
            actions = self._policy.act(situation, 1.0).action
        if self._settings.epsilon:
            is_random = self._random.random(environments.count) < self._settings.epsilon
            # Transposed so that the mask also broadcasts over continuous actions, [environments, actions].
            actions = np.where(is_random, environments.random_actions(self._random).T, actions.T).T
        environments.step(actions)
        finished = self._playing & (environments.ended | (environments.lengths >= self._settings.max_steps))
        if finished.any():
            self.scores += environments.scores[finished].tolist()
            self.lengths += environments.lengths[finished].tolist()
            self._statistics += [
                episode.statistics
                for episode, counted in zip(environments.episodes(), finished[environments.ended], strict=True)
                if counted
            ]
            self.cut_off += int(np.count_nonzero(finished & ~environments.ended))
            self._playing &= ~finished

    def summary(self) -> dict[str, float]:
        """Statistics of the returns, and the mean of each statistic that the environment reported."""
        summary = summarise(self.scores, self.lengths, self.cut_off)
        taken = {*summary, *OTHER_RESULT_KEYS}
        return prefix_collisions(mean_statistics(self._statistics), taken, "statistics/") | summary


def summarise(scores: Sequence[float], lengths: Sequence[int], cut_off: int) -> dict[str, float]:
    """The JSON keys that every evaluation reports. `cut_off` counts episodes stopped by the step limit."""
    return {
        "episodes": len(scores),
        "mean_return": float(np.mean(scores)),
        "std_return": float(np.std(scores)),
        "min_return": min(scores),
        "max_return": max(scores),
        "mean_length": float(np.mean(lengths)),
        "cut_off": cut_off,
    }
