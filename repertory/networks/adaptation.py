"""What PPO adapts during a run: its horizon, and the weight of novelty. Both keep their evidence in buffers."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from protocol.interfaces.job import Columns, Context
from protocol.settings import Schedule
from repertory.estimators.novelty import fingerprints, first_visits

FIRST_GAMMA, FIRST_LAMBDA = 0.99, 0.9
LONG_LAMBDA = 0.99  # a critic learns far rewards slowly, so advantages must then rely on it less
LONG_EPISODES = 10  # the lengthened horizon, in episodes, so that their last rewards count nearly as their first
EPISODE_DECAY = 0.98  # of the sums over episodes, for each update
LEAST_EPISODES = 8
PATIENT_UPDATES = 24  # without any reward. Novelty narrows a policy, which costs where chance alone finds rewards
ENOUGH_REWARDS = 16  # unrolls that have one. From then on rewards alone lead
FADE = Schedule(start=3, end=0, over=0.8)  # cut off at 1, it falls from about half of the budget


class Horizon(nn.Module):
    """A discount that starts at 0.99, and rises to suit the episodes once it misleads.

    It misleads where an episode's start is worth far more than its score, spread evenly, would make it. The policy then
    takes an early gain, and gives up the rest of the episode for it.
    """

    steps: Tensor  # 1 / (1 - gamma)
    sums: Tensor  # of steps, of their rewards, of episodes, and of their first values
    first_gamma = FIRST_GAMMA
    per_task = True

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))  # 0 until it is lengthened
        self.register_buffer("sums", torch.zeros(4, dtype=torch.float64))

    @property
    def lengthened(self) -> Tensor:
        return self.steps > 0

    @property
    def gamma(self) -> Tensor:
        return torch.where(self.lengthened, 1 - 1 / self.steps, FIRST_GAMMA)

    @property
    def gae_lambda(self) -> Tensor:
        return torch.where(self.lengthened, LONG_LAMBDA, FIRST_LAMBDA)

    def update(self, value: Tensor, deviation: Tensor, data: Columns, context: Context) -> None:
        """Add a batch of unrolls. `value`, [batch, time + 1], is the critic's, and `deviation` that of the returns."""
        played, first = data["played"][:, 1:], data["first"][:, 1:] * data["played"][:, 1:]
        terms = (played, played * data["reward"][:, 1:], first, first * value[:, 1:])
        added = torch.stack([term.double().sum() for term in terms])
        self.sums.mul_(EPISODE_DECAY).add_(context.sum_over_learners(added))
        steps, rewards, episodes, first_values = self.sums
        length = steps / episodes.clamp(min=1)
        even = rewards / steps.clamp(min=1) * (1 - FIRST_GAMMA**length) / (1 - FIRST_GAMMA)
        early_gain = first_values / episodes.clamp(min=1) - even
        is_short = (episodes >= LEAST_EPISODES) & (length * (1 - FIRST_GAMMA) > 2)
        misleads = is_short & (early_gain > even.abs()) & (early_gain > deviation)
        self.steps.copy_(torch.where(misleads & ~self.lengthened, LONG_EPISODES * length, self.steps))


class Novelty(nn.Module):
    """A bonus for observations that are new in their episode, which is due while no rewards come."""

    rewarded: Tensor  # unrolls whose rewards tell good actions from bad
    waited: Tensor  # updates before the first of them
    per_task = True

    def __init__(self) -> None:
        super().__init__()
        for name in ("rewarded", "waited"):
            self.register_buffer(name, torch.zeros(()))

    def update(self, data: Columns, context: Context) -> None:
        """Count a batch of unrolls. A constant reward tells nothing, unless a termination ends it."""
        reward, played = data["reward"], ~data["last"]
        varies = reward.where(played, -torch.inf).amax(1) > reward.where(played, torch.inf).amin(1)
        ends = (played & (data["discount"] == 0) & (reward != 0)).any(1)
        self.rewarded.add_(context.sum_over_learners((varies | ends).sum().float()))
        self.waited.add_(self.rewarded == 0)

    @property
    def rarity(self) -> Tensor:
        """1 once the first updates have had no reward, and 0 again once enough unrolls have one."""
        return (self.waited >= PATIENT_UPDATES) * (ENOUGH_REWARDS - self.rewarded).clamp(min=0) / ENOUGH_REWARDS

    def bonus(self, frames: Iterable[Tensor], data: Columns, context: Context) -> Tensor:
        """[batch, time]: of mean 0, and fading with the budget. `frames` are each [batch, time + 1, ...]."""
        played = data["played"][:, :-1]
        unpaid_end = (data["discount"] == 0) & (data["reward"] == 0)  # which is no discovery
        is_new = first_visits(fingerprints(frames), data["first"])[:, 1:] & ~unpaid_end[:, :-1]
        # A mean for each time, as an unroll's first rows have no past.
        new, steps = context.sum_over_learners(torch.stack([(is_new * played).sum(0), played.sum(0)]))
        bonus: Tensor = (is_new.float() - new / steps.clamp(min=1)) * played
        return bonus * context.clock.at(FADE).clamp(max=1)
