"""Keeps what the agent saw in one episode of an evaluation, which gives a video at no cost to the environment."""

from typing import Generic, TypeVar

from actors.environments.batched import BatchedEnvironments
from actors.evaluation.episodes import Evaluation
from protocol.task import Task
from protocol.transport.packing import Array

T = TypeVar("T")
MAX_FRAMES = 100


class Subsampler(Generic[T]):
    """Keeps at most `most` evenly spaced frames of an episode whose length is not known in advance."""

    def __init__(self, most: int) -> None:
        self.frames: list[T] = []
        self._most = most
        self._offered = -1
        self._stride = 1

    def wants_next(self) -> bool:
        """Whether to keep the next frame. When full, it drops every other frame and doubles its stride."""
        if len(self.frames) >= self._most:
            self.frames = self.frames[::2]
            self._stride *= 2
        self._offered += 1
        return self._offered % self._stride == 0


def shown_part(task: Task) -> str:
    """The part of the observation that a video shows: an image if there is one."""
    return next(iter(task.images or task.frames))


class WatchedEpisode:
    """The first episode of an evaluation's first environment. Call `see` after each of the evaluation's steps."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.observations = Subsampler[Array](MAX_FRAMES)
        self.score = 0.0
        self.length = 0
        self._over = bool(task.game)  # a board is shown as its text, which is not in the observation

    def see(self, evaluation: Evaluation, environments: BatchedEnvironments) -> None:
        if self._over:
            return
        self._over = not evaluation.plays_first_episode
        if self.observations.wants_next() or self._over:
            self.observations.frames.append(environments.situation.frames[shown_part(self.task)][0, -1].copy())
        self.score = float(environments.scores[0])
        self.length = int(environments.lengths[0])
