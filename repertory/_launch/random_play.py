"""Random steps of one copy of an environment, from which a launch learns what it needs."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.environments.batched import make_environments
from actors.environments.copies import Copies
from actors.environments.vector import Environments
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.task import Task
from protocol.settings import SHORT_EPISODE_STEPS, Section
from protocol.transport.packing import Array

STEPS = 2000
FIRST_STEPS = 500
MAX_VALUES = 64  # of an observation. So few steps say nothing of a wider one


class Play(NamedTuple):
    """Consecutive steps, each [steps, ...]."""

    observations: Tensor
    actions: Tensor  # one-hots, and then continuous values
    targets: Tensor  # the reward, and then the change of each value of the observation
    starts: Tensor  # the index of the first step of each one's episode
    may_be_cut: bool  # it was a single copy, which can be reset at any step, and no episode terminated


def can_test(task: Task) -> bool:
    return (
        bool(task.spaces)
        and not task.for_policy.parts
        and len(task.frame.shape) == 1
        and task.frame.shape[0] <= MAX_VALUES
    )


def play_randomly(
    algorithm: Algorithm[Section], held_steps: int = 1, suffices: Callable[[Play], bool] | None = None
) -> Play:
    """Continuous actions are repeated for `held_steps` on average. It ends early if its first part `suffices`."""
    task, random = algorithm.task, np.random.default_rng(0)
    observations: list[Array] = []
    actions: list[Array] = []
    targets, starts, heads = [], [], len(task.choices)
    with closing(make_environments(algorithm.run, task, 1)) as environments:
        environments.reset(np.random.SeedSequence(0))
        start, may_be_cut = 0, isinstance(environments, Environments) and isinstance(environments.vector, Copies)
        while len(observations) < STEPS:
            before = environments.situation.observation[0, -1].astype(np.float64)
            action = environments.random_actions(random)
            if held_steps > 1 and len(observations) > start and random.random() > 1 / held_steps:
                action[0, heads:] = actions[-1][heads:]
            row = environments.step(action)
            if row["last"][0]:
                start = len(observations)
                continue
            observations.append(before)
            actions.append(np.ravel(row["action"]))
            targets.append(np.append(row["reward"], environments.situation.observation[0, -1] - before))
            starts.append(start)
            may_be_cut &= bool(row["discount"][0])
            if suffices and len(starts) == FIRST_STEPS:
                play = _as_play(observations, actions, targets, starts, may_be_cut, heads)
                if suffices(play):
                    return play
    return _as_play(observations, actions, targets, starts, may_be_cut, heads)


def is_continuing(play: Play) -> bool:
    """As `Trials.is_continuing`. Early rewards must be dense, and later ones near their range."""
    episodes = [play.observations[play.starts == start] for start in play.starts.unique()[:2]]
    steps = min(map(len, episodes))
    if not play.may_be_cut or len(episodes) < 2 or steps < 2 * SHORT_EPISODE_STEPS:
        return False
    first, second = (episode[:steps] for episode in episodes)
    shows_the_time = ((first == second).all(0) & (first != first[0]).any(0)).any()
    rewards, ages = play.targets[:, 0], torch.arange(len(play.starts)) - play.starts
    early = rewards[ages < SHORT_EPISODE_STEPS]
    low, high = early.aminmax()
    within = (rewards >= low - (high - low)) & (rewards <= high + (high - low))
    return not shows_the_time and 2 * len(early.unique()) > len(early) and bool(within.all())


def _as_play(observations: Any, actions: Any, targets: Any, starts: list[int], may_be_cut: bool, heads: int) -> Play:
    observed, acted, followed = (
        torch.from_numpy(np.array(one, np.float64)) for one in (observations, actions, targets)
    )
    one_hots = [acted[:, head, None] == acted[:, head].unique() for head in range(heads)]
    return Play(observed, torch.cat([*one_hots, acted[:, heads:]], 1), followed, torch.tensor(starts), may_be_cut)
