"""Plays fresh episodes with one policy, and summarises their returns."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from actors.environments.batched import BatchedEnvironments
from protocol.algorithm import Policy
from protocol.formats.metrics import prefix_collisions
from protocol.game import REACHED_MAX_MOVES
from protocol.lifecycle import building
from protocol.meters import mean_statistics
from protocol.settings import EvaluationSettings, Settings
from protocol.transport.packing import Array

MAX_ENVIRONMENTS = 100
# These keys mark the result of a match or of a multi-task run, so an environment's statistics must not use them.
OTHER_RESULT_KEYS = ("elo", "elo_interval", "against", "tasks", "sampled", "greedy_return", "sampled_return")
# An episode is stuck once it has earned nothing for this many steps, and for this many times the usual length.
STUCK_STEPS = 2000
STUCK_LENGTHS = 10


def copies_for(run: Settings, episodes: int) -> int:
    """How many copies of the environment play an evaluation. A user who can afford few sets `actors.environments`."""
    return min(episodes, run.actors.environments, MAX_ENVIRONMENTS)


class Evaluation:
    """Plays `episodes` episodes, in rounds of one episode per environment. Call `step` until `done`.

    Counting the first episodes to finish instead would bias the result towards short ones. `usual_length` gives the
    length of training episodes, or infinity. With it, an episode that is stuck is cut off.
    """

    def __init__(
        self,
        environments: BatchedEnvironments,
        policy: Policy,
        settings: EvaluationSettings,
        episodes: int,
        seed: np.random.SeedSequence,
        usual_length: Callable[[], float] | None = None,
    ) -> None:
        self.scores: list[float] = []
        self.lengths: list[int] = []
        self._numbers: list[int] = []  # of the episodes in `scores`, by round and then by environment
        self._round_start = 0
        self._statistics: list[dict[str, float]] = []
        self.cut_off = 0  # episodes that reached the step limit, or were stuck
        self.errors: list[str] = []  # of the episodes in which the environment raised
        self._raised: list[int] = []  # their places in `scores`
        self._usual_length = usual_length
        self._limit = settings.step_limit(environments.time_limit)
        self._idle_steps = np.zeros(environments.count, np.int64)  # since each episode's last reward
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

    @property
    def plays_first_episode(self) -> bool:
        """Whether the first environment is still in its first episode."""
        return self._round_start == 0 and bool(self._playing[0])

    def step(self) -> None:
        """Step every environment once, after starting a new round if the previous one is over."""
        environments = self._environments
        if not self._playing.any():
            with building():  # many simulators start on their first reset
                environments.reset(self._seed.spawn(1)[0])
            self._playing = np.arange(environments.count) < self._episodes - len(self.scores)
            self._round_start = len(self.scores)
            self._idle_steps[:] = 0
        # A policy samples from torch's generator, which in a serial run is also the actors' and the learner's.
        outer_state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(int(self._random.integers(2**62)))
        with torch.inference_mode():
            actions = self._policy.act(environments.situation, 1.0).action
        torch.default_generator.set_state(outer_state)
        if self._settings.epsilon:
            is_random = self._random.random(environments.count) < self._settings.epsilon
            # Transposed so that the mask also broadcasts over continuous actions, [environments, actions].
            actions = np.where(is_random, environments.random_actions(self._random).T, actions.T).T
        self._idle_steps = (self._idle_steps + 1) * (environments.step(actions)["reward"] == 0)
        self._count_errors()
        finished = self._playing & (environments.ended | (environments.lengths >= self._limit) | self._stuck())
        if finished.any():
            self.scores += environments.scores[finished].tolist()
            self._numbers += (self._round_start + np.flatnonzero(finished)).tolist()
            self.lengths += environments.lengths[finished].tolist()
            ended = zip(environments.episodes(), finished[environments.ended], strict=True)
            statistics = [episode.statistics for episode, counted in ended if counted]
            self._statistics += statistics
            self.cut_off += sum(bool(one.get(REACHED_MAX_MOVES)) for one in statistics)
            self.cut_off += int(np.count_nonzero(finished & ~environments.ended))
            self._playing &= ~finished
        if self.done:
            # Nobody knows how those episodes would have ended, and an error must never pay.
            lowest = min(self.scores)
            for place in self._raised:
                self.scores[place] = lowest

    def _count_errors(self) -> None:
        for index, (score, length, error) in self._environments.raised.items():
            if self._playing[index]:
                self._playing[index] = False
                self._raised.append(len(self.scores))
                self.scores.append(score)
                self._numbers.append(self._round_start + index)
                self.lengths.append(length)
                self.errors.append(error)

    def _stuck(self) -> Array:
        """[environments]. Only looked at every STUCK_STEPS idle steps, as `usual_length` may read a file."""
        due = self._playing & (self._idle_steps > 0) & (self._idle_steps % STUCK_STEPS == 0)
        if self._usual_length is None or self._settings.max_steps or not due.any():
            return np.zeros(len(due), np.bool_)
        return np.asarray(due & (self._idle_steps >= STUCK_LENGTHS * self._usual_length()))

    def in_order(self) -> Array:
        """The scores in the order of their seeds, so that they pair up with those of another policy."""
        return np.asarray(np.array(self.scores)[np.argsort(self._numbers)])

    def summary(self) -> dict[str, float]:
        """Statistics of the returns, and the mean of each statistic that the environment reported."""
        summary = summarise(self.scores, self.lengths, self.cut_off) | {"errors": len(self.errors)}
        taken = {*summary, *OTHER_RESULT_KEYS}
        return prefix_collisions(mean_statistics(self._statistics), taken, "statistics/") | summary


def remarks(values: Mapping[str, float]) -> str:
    """What a reader of an evaluation's score must also know, to follow it in a line of text."""
    notes = [
        "with sampled actions" if values.get("sampled") else "",
        f"{values['cut_off']} of them cut off" if values["cut_off"] else "",
        f"the environment raised in {values['errors']}, which count as the worst" if values.get("errors") else "",
    ]
    return "".join(f", {note}" for note in notes if note)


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
