"""Tests, on random play, whether earlier observations predict the next reward or observation better than the present.

Each predictor is a kernel ridge regression, scored on steps that it was not fitted to. All share a flexible kernel on
the present observation and action, since earlier observations also help a predictor that is merely too simple.
"""

import torch
from torch import Tensor

from protocol.interfaces.choices import Memory
from repertory._launch.random_play import Play

STACKS = (4, 8, 16, 32)
RIDGES = (0.03, 10.0)  # each target takes the better
CLIP = 3.0  # standard deviations, so that a few large rewards do not decide
# Earlier observations matter if they explain this share of the variance, and this share of what was left of it.
LEAST_GAIN, LEAST_SHARE = 0.25, 0.5
LEAST_ERRORS = 5.0  # standard errors of that gain
ENOUGH = 0.8  # of the largest gain. The shortest stack that has it is chosen
NO_MEMORY = Memory(1, "In random play, earlier observations explain little more than the newest alone")


def present_suffices(play: Play) -> bool:
    """Whether the newest observation leaves too little unexplained for memory to matter."""
    return _are_small(_errors(_present_kernel(play), _targets(play)))


def _are_small(errors: Tensor) -> bool:
    return bool(errors.mean(0).max() < LEAST_GAIN)


def needed_memory(play: Play, may_add_feedback: bool = True) -> Memory:
    """The least memory that random play calls for."""
    present, targets = _present_kernel(play), _targets(play)
    baseline = _errors(present, targets)
    if _are_small(baseline):
        return NO_MEMORY

    def gains(remembered: Tensor) -> Tensor:
        """The share of the variance that these features explain, as in `_errors`, or 0 where that is not clear."""
        saved = baseline - _errors(present * _linear_kernel(remembered), targets)
        gain = saved.mean(0)
        clear = (gain > LEAST_SHARE * baseline.mean(0)) & (gain > LEAST_ERRORS * saved.std(0) / len(saved) ** 0.5)
        return gain.where(clear & (gain > LEAST_GAIN), 0)

    # By frames and feedback, from the cheapest on.
    found = {(frames, False): gains(_recent_changes(play, frames)) for frames in STACKS}
    found[0, False] = gains(_whole_episode(play))
    if may_add_feedback:
        found[STACKS[0], True] = gains(_recent_feedback(play, STACKS[0]))
        found[0, True] = gains(_whole_feedback(play))
    for (frames, _), gain in found.items():
        gain[1] *= frames > 0  # a recurrent core is too slow to add for what may not matter to the reward
    largest = max(float(gain.max()) for gain in found.values())
    if not largest:
        return NO_MEMORY
    (frames, feedback), gain = next((key, gain) for key, gain in found.items() if gain.max() >= ENOUGH * largest)
    kind = "actions and rewards" if feedback else "observations"
    source = f"the last {frames} {kind}" if frames else f"an episode's earlier {kind}"
    target = "the next observation" if gain.argmax() else "the reward"
    share = min(1.0, float(gain.max()))
    evidence = f"In random play, {source} explain {share:.0%} more of {target} than the newest observation alone"
    return Memory(frames, evidence, feedback)


def longest_that_fails(needed: Memory) -> int:
    """The longest stack that was tried and found too short."""
    return max((frames for frames in STACKS if frames < needed.frames or not needed.frames), default=1)


def _targets(play: Play) -> Tensor:
    return _standardised(_standardised(play.targets).clamp(-CLIP, CLIP))


def _fitted(steps: Tensor) -> Tensor:
    return steps[: len(steps) // 2]


def _scored(steps: Tensor) -> Tensor:
    return steps[len(steps) // 2 :]


def _standardised(values: Tensor) -> Tensor:
    deviation = values.std(0)
    return ((values - values.mean(0)) / deviation.where(deviation > 0, 1)).float()


def _linear_kernel(values: Tensor) -> Tensor:
    """[steps, fitted steps]."""
    features = _standardised(values)
    return 1 + features @ _fitted(features).T / features.shape[1]


def _present_kernel(play: Play) -> Tensor:
    """[steps, fitted steps]: linear and Gaussian in the observation, times linear in the action."""
    observations = _standardised(play.observations)
    gaussian = (-torch.cdist(observations, _fitted(observations)).square() / observations.shape[1]).exp()
    return (_linear_kernel(observations) + gaussian) * _linear_kernel(play.actions)


def _recent_changes(play: Play, frames: int) -> Tensor:
    """[steps, features]: the changes within each step's stack, which an episode's first observation fills."""
    rows = (torch.arange(len(play.starts))[:, None] - torch.arange(frames)).maximum(play.starts[:, None])
    return play.observations[rows].diff(dim=1).flatten(1)


def _whole_episode(play: Play) -> Tensor:
    """[steps, features]: the episode's first observation, and the sum of its observations so far."""
    centred = play.observations - play.observations.mean(0)
    sums = centred.cumsum(0) - centred
    return torch.cat([centred[play.starts], sums - sums[play.starts]], 1)


def _feedback(play: Play) -> Tensor:
    """[steps, features]: each step's action, its reward, and their product."""
    actions, reward = _standardised(play.actions), _standardised(play.targets[:, :1])
    return torch.cat([actions, reward, actions * reward], 1)


def _recent_feedback(play: Play, frames: int) -> Tensor:
    """[steps, features]: that of the steps before each one, and zeros before its episode."""
    rows = torch.arange(len(play.starts))[:, None] - 1 - torch.arange(frames)
    return (_feedback(play)[rows] * (rows >= play.starts[:, None])[..., None]).flatten(1)


def _whole_feedback(play: Play) -> Tensor:
    """[steps, features]: the mean of that of the episode's earlier steps."""
    feedback = _feedback(play)
    sums = feedback.cumsum(0) - feedback
    return (sums - sums[play.starts]) / (torch.arange(len(sums)) - play.starts).clamp(min=1)[:, None]


def _errors(kernel: Tensor, targets: Tensor) -> Tensor:
    """[scored steps, 2]: the squared error of the reward, and the mean of those of the observation's changes.

    A mean, since any system has a few values whose changes are hard to predict, and easy to extrapolate.
    """
    candidates = [_scored(targets).square()]  # of predicting the mean
    for ridge in RIDGES:
        weights = torch.linalg.solve(_fitted(kernel) + ridge * torch.eye(kernel.shape[1]), _fitted(targets))
        candidates.append(
            ((_scored(kernel) @ weights).clamp(targets.amin(0), targets.amax(0)) - _scored(targets)).square()
        )
    stacked = torch.stack(candidates)
    errors = stacked.take_along_dim(stacked.mean(1).argmin(0)[None, None], 0)[0]
    changing = (targets[:, 1:] != 0).any(0).sum().clamp(min=1)
    return torch.stack([errors[:, 0], errors[:, 1:].sum(1) / changing], 1)
