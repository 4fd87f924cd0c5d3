"""Scoring one set of weights on fresh episodes."""

from collections.abc import Sequence

import numpy as np
import torch

from actors.environments.factory import AnyEnvironments
from protocol.algorithm import Policy
from protocol.formats.metrics import prefix_collisions
from protocol.meters import mean_statistics
from protocol.settings import EvaluationSettings

MAX_ENVIRONMENTS = 100
# Readers take a result with one of these keys for that of a match, or of several tasks.
OTHER_RESULT_KEYS = ("elo", "elo_interval", "against", "tasks")


class Evaluation:
    """Plays in rounds of one episode for each environment.

    Taking the first episodes to end, instead, would favour the short ones.
    """

    def __init__(
        self,
        environments: AnyEnvironments,
        policy: Policy,
        settings: EvaluationSettings,
        episodes: int,
        seed: np.random.SeedSequence,
    ) -> None:
        self.scores: list[float] = []
        self.lengths: list[int] = []
        self._statistics: list[dict[str, float]] = []
        self.cut_off = 0  # episodes that reached the step limit
        self._environments, self._policy, self._settings = environments, policy, settings
        self._episodes, self._seed = episodes, seed
        self._random = np.random.default_rng(seed)
        self._playing = np.zeros(environments.count, np.bool_)

    @property
    def done(self) -> bool:
        return len(self.scores) == self._episodes

    def step(self) -> None:
        environments = self._environments
        if not self._playing.any():
            environments.reset(self._seed.spawn(1)[0])
            self._playing = np.arange(environments.count) < self._episodes - len(self.scores)
        situation = environments.situation
        with torch.inference_mode():
            actions = self._policy.act(situation, 1.0).action
        if self._settings.epsilon:
            is_random = self._random.random(environments.count) < self._settings.epsilon
            actions = np.where(is_random, environments.random_actions(self._random).T, actions.T).T
        environments.step(actions)
        over = self._playing & (environments.ended | (environments.lengths >= self._settings.max_steps))
        if over.any():
            self.scores += environments.scores[over].tolist()
            self.lengths += environments.lengths[over].tolist()
            self._statistics += [
                episode.statistics
                for episode, counted in zip(environments.episodes(), over[environments.ended], strict=True)
                if counted
            ]
            self.cut_off += int(np.count_nonzero(over & ~environments.ended))
            self._playing &= ~over

    def summary(self) -> dict[str, float]:
        summary = summarise(self.scores, self.lengths, self.cut_off)
        taken = {*summary, *OTHER_RESULT_KEYS}
        return prefix_collisions(mean_statistics(self._statistics), taken, "statistics/") | summary


def summarise(scores: Sequence[float], lengths: Sequence[int], cut_off: int) -> dict[str, float]:
    return {
        "episodes": len(scores),
        "mean_return": float(np.mean(scores)),
        "std_return": float(np.std(scores)),
        "min_return": min(scores),
        "max_return": max(scores),
        "mean_length": float(np.mean(lengths)),
        "cut_off": cut_off,
    }
