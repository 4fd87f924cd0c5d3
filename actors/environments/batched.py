"""The interface through which actors and evaluations step a batch of environments.

`vector.Environments` implements it for Gymnasium, and `boards.Boards` for board games.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from actors.environments.boards import Boards
from actors.environments.vector import Environments
from protocol.interfaces.task import Situation, Task
from protocol.messages import Episode
from protocol.settings import EnvSettings, Settings
from protocol.transport.packing import Array


class BatchedEnvironments(Protocol):
    """`count` environments that step together. Call `reset` once before anything else.

    An environment whose episode has ended spends its next step on starting a new one. That step ignores its action,
    and its row is flagged `last` and holds only the final observation.
    """

    count: int
    situation: Situation  # what the policy acts on next
    ended: Array  # [count], True where `situation` holds an episode's final observation
    scores: Array  # [count], the current episode's return so far. Player 0's in a board game
    lengths: Array  # [count], the current episode's steps so far
    time_limit: int | None  # the steps after which every episode has ended, if that is declared
    # For each environment that raised in mid-episode in the last step: its return and length so far, and the error.
    raised: dict[int, tuple[float, int, str]]

    def reset(self, seed: np.random.SeedSequence) -> None:
        """Seed every environment and start a new episode in each."""

    def step(self, actions: Array) -> dict[str, Array]:
        """Play one action in each environment, and return their rows: [count, ...] for each of `Task.row_fields`."""

    def random_actions(self, random: np.random.Generator) -> Array:
        """A uniformly random legal action for each environment."""

    def episodes(self) -> list[Episode]:
        """The results of the episodes that the last step ended, in the environments' order."""

    def close(self) -> None: ...


def make_environments(
    run: Settings, task: Task, count: int, opening_moves: int = 0, info_keys: Sequence[str] = ()
) -> BatchedEnvironments:
    """Make `count` environments of the task.

    `opening_moves` applies only to a board game, and `info_keys` only to a Gymnasium environment.
    """
    if task.game:
        return Boards(task.game, count, run.env.max_moves, opening_moves)
    return gymnasium_environments(run.env, task, count, run.actors.threads, info_keys)


def gymnasium_environments(
    settings: EnvSettings, task: Task, count: int, threads: int = 1, info_keys: Sequence[str] = ()
) -> Environments:
    """Make `count` environments, and refuse them if their spaces are not the task's."""
    assert task.spaces
    return Environments(settings, count, threads, info_keys, task.spaces.reading, task.spaces)
