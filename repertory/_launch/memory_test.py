"""Tests, on random play, whether earlier observations predict the next reward or observation better than the present.

Each predictor is a kernel ridge regression, scored on steps that it was not fitted to. All share a flexible kernel on
the present observation and action, since earlier observations also help a predictor that is merely too simple.
"""

from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actors.environments.batched import make_environments
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.choices import Memory
from protocol.interfaces.task import Task
from protocol.settings import Section
from protocol.transport.packing import Array

STEPS = 2000
MAX_VALUES = 64  # of an observation. So few steps say nothing of a wider one
STACKS = (4, 8, 16, 32)
RIDGES = (0.03, 10.0)  # each target takes the better
CLIP = 3.0  # standard deviations, so that a few large rewards do not decide
# Earlier observations matter if they explain this share of the variance, and this share of what was left of it.
LEAST_GAIN, LEAST_SHARE = 0.25, 0.5
LEAST_ERRORS = 5.0  # standard errors of that gain
ENOUGH = 0.8  # of the largest gain. The shortest stack that has it is chosen
FITTED = slice(None, STEPS // 2)
SCORED = slice(STEPS // 2, None)
NO_MEMORY = Memory(1, "In random play, earlier observations explain little more than the newest alone")


class _Play(NamedTuple):
    """Consecutive steps, each [steps, ...]."""

    observations: Tensor
    actions: Tensor  # one-hots, and then continuous values
    targets: Tensor  # the reward, and then the change of each value of the observation
    starts: Tensor  # the index of the first step of each one's episode


def can_test(task: Task) -> bool:
    return bool(task.spaces) and not task.images and len(task.frame.shape) == 1 and task.frame.shape[0] <= MAX_VALUES


def needed_memory(algorithm: Algorithm[Section]) -> Memory:
    """The least memory that random play calls for."""
    play = _play_randomly(algorithm)
    present, targets = _present_kernel(play), _standardised(_standardised(play.targets).clamp(-CLIP, CLIP))
    baseline = _errors(present, targets)
    if baseline.mean(0).max() < LEAST_GAIN:
        return NO_MEMORY

    def gains(remembered: Tensor) -> Tensor:
        """The share of the variance that these features explain, as in `_errors`, or 0 where that is not clear."""
        saved = baseline - _errors(present * _linear_kernel(remembered), targets)
        gain = saved.mean(0)
        clear = (gain > LEAST_SHARE * baseline.mean(0)) & (gain > LEAST_ERRORS * saved.std(0) / len(saved) ** 0.5)
        return gain.where(clear & (gain > LEAST_GAIN), 0)

    found = {frames: gains(_recent_changes(play, frames)) for frames in STACKS}
    found[0] = gains(_whole_episode(play))
    found[0][1] = 0  # a recurrent core is too slow to add for what may not matter to the reward
    largest = max(float(gain.max()) for gain in found.values())
    if not largest:
        return NO_MEMORY
    frames, gain = next((frames, gain) for frames, gain in found.items() if gain.max() >= ENOUGH * largest)
    source = f"the last {frames} observations" if frames else "an episode's earlier observations"
    target = "the next observation" if gain.argmax() else "the reward"
    return Memory(
        frames,
        f"In random play, {source} explain {min(1.0, float(gain.max())):.0%} more of {target} than the newest alone",
    )


def _play_randomly(algorithm: Algorithm[Section]) -> _Play:
    task, random = algorithm.task, np.random.default_rng(0)
    observations: list[Array] = []
    actions, targets, starts = [], [], []
    with closing(make_environments(algorithm.run, task, 1)) as environments:
        environments.reset(np.random.SeedSequence(0))
        start = 0
        while len(observations) < STEPS:
            before = environments.situation.observation[0, -1].astype(np.float64)
            row = environments.step(environments.random_actions(random))
            if row["last"][0]:
                start = len(observations)
                continue
            observations.append(before)
            actions.append(np.ravel(row["action"]))
            targets.append(np.append(row["reward"], environments.situation.observation[0, -1] - before))
            starts.append(start)
    observed, acted, followed = (
        torch.from_numpy(np.array(one, np.float64)) for one in (observations, actions, targets)
    )
    heads = len(task.choices)
    one_hots = [acted[:, head, None] == acted[:, head].unique() for head in range(heads)]
    return _Play(observed, torch.cat([*one_hots, acted[:, heads:]], 1), followed, torch.tensor(starts))


def _standardised(values: Tensor) -> Tensor:
    deviation = values.std(0)
    return ((values - values.mean(0)) / deviation.where(deviation > 0, 1)).float()


def _linear_kernel(values: Tensor) -> Tensor:
    """[steps, fitted steps]."""
    features = _standardised(values)
    return 1 + features @ features[FITTED].T / features.shape[1]


def _present_kernel(play: _Play) -> Tensor:
    """[steps, fitted steps]: linear and Gaussian in the observation, times linear in the action."""
    observations = _standardised(play.observations)
    gaussian = (-torch.cdist(observations, observations[FITTED]).square() / observations.shape[1]).exp()
    return (_linear_kernel(observations) + gaussian) * _linear_kernel(play.actions)


def _recent_changes(play: _Play, frames: int) -> Tensor:
    """[steps, features]: the changes within each step's stack, which an episode's first observation fills."""
    rows = (torch.arange(len(play.starts))[:, None] - torch.arange(frames)).maximum(play.starts[:, None])
    return play.observations[rows].diff(dim=1).flatten(1)


def _whole_episode(play: _Play) -> Tensor:
    """[steps, features]: the episode's first observation, and the sum of its observations so far."""
    centred = play.observations - play.observations.mean(0)
    sums = centred.cumsum(0) - centred
    return torch.cat([centred[play.starts], sums - sums[play.starts]], 1)


def _errors(kernel: Tensor, targets: Tensor) -> Tensor:
    """[scored steps, 2]: the squared error of the reward, and the mean of those of the observation's changes.

    A mean, since any system has a few values whose changes are hard to predict, and easy to extrapolate.
    """
    candidates = [targets[SCORED].square()]  # of predicting the mean
    for ridge in RIDGES:
        weights = torch.linalg.solve(kernel[FITTED] + ridge * torch.eye(kernel.shape[1]), targets[FITTED])
        candidates.append(
            ((kernel[SCORED] @ weights).clamp(targets.amin(0), targets.amax(0)) - targets[SCORED]).square()
        )
    stacked = torch.stack(candidates)
    errors = stacked.take_along_dim(stacked.mean(1).argmin(0)[None, None], 0)[0]
    changing = (targets[:, 1:] != 0).any(0).sum().clamp(min=1)
    return torch.stack([errors[:, 0], errors[:, 1:].sum(1) / changing], 1)
