"""What PPO adapts during a run: its horizon, and the weight of novelty. Both keep their evidence in buffers."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from protocol.interfaces.job import Columns, Context
from protocol.settings import Schedule
from repertory.estimators.novelty import fingerprints, first_visits

FIRST_HORIZON = 100  # steps, which is 1 / (1 - gamma)
SURVIVAL_HORIZON = 200  # the longest for episodes that merely grow
LONG_EPISODES = 10  # the lengthened horizon, in episodes, so that their last rewards count nearly as their first
# A critic learns far rewards slowly, so advantages sum this share of the horizon before they rely on it.
ADVANTAGE_SHARE, LONGEST_ADVANTAGE = 0.1, 100
EPISODE_DECAY = 0.98  # of the sums over episodes, for each update
LEAST_EPISODES = 8
PATIENT_UPDATES = 24  # without any reward. Novelty narrows a policy, which costs where chance alone finds rewards
ENOUGH_REWARDS = 16  # unrolls that have one. From then on rewards alone lead
FADE = Schedule(start=3, end=0, over=0.8)  # cut off at 1, it falls from about half of the budget


class Horizon(nn.Module):
    """A discount that starts at 0.99, and rises to suit the episodes.

    Once they last three times as long as at first, the policy is learning to survive, and the horizon follows half
    their length. It is `lengthened` to many episodes once the discount misleads: an episode's start is then worth far
    more than its score, spread evenly, would make it, as the policy takes an early gain and gives up the rest for it.
    Where only time ends episodes, it shows sooner, and in short ones too: their start is worth far more than their end.
    """

    steps: Tensor  # 1 / (1 - gamma)
    shortest: Tensor  # the least mean length of episodes that mostly terminated, or 0 before there is one
    misled: Tensor  # for how many steps of each copy, in a row
    sums: Tensor  # of steps, of their rewards, of episodes, of their first values, of terminations, and of last values
    first_gamma = 1 - 1 / FIRST_HORIZON
    per_task = True

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("steps", torch.tensor(float(FIRST_HORIZON)))
        for name in ("shortest", "misled"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("sums", torch.zeros(6, dtype=torch.float64))

    @property
    def lengthened(self) -> Tensor:
        return self.steps > SURVIVAL_HORIZON

    @property
    def follows_episodes(self) -> Tensor:
        return (self.steps > FIRST_HORIZON) & ~self.lengthened

    @property
    def gamma(self) -> Tensor:
        return 1 - 1 / self.steps

    @property
    def gae_lambda(self) -> Tensor:
        return 1 - 1 / (ADVANTAGE_SHARE * self.steps).clamp(max=LONGEST_ADVANTAGE)

    def update(self, value: Tensor, deviation: Tensor, data: Columns, context: Context) -> None:
        """Add a batch of unrolls. `value`, [batch, time + 1], is the critic's, and `deviation` that of the returns."""
        played, first = data["played"][:, 1:], data["first"][:, 1:] * data["played"][:, 1:]
        terminated = played * (data["discount"][:, 1:] == 0)
        last_value = value[:, 1:].where((played == 0) & (data["discount"][:, :-1] != 0), 0)  # after a truncation
        terms = (played, played * data["reward"][:, 1:], first, first * value[:, 1:], terminated, last_value)
        added = torch.stack([term.double().sum() for term in terms])
        self.sums.mul_(EPISODE_DECAY).add_(context.sum_over_learners(added))
        steps, rewards, episodes, first_values, terminations, last_values = self.sums
        length, is_known = steps / episodes.clamp(min=1), episodes >= LEAST_EPISODES
        dies = is_known & (2 * terminations > episodes)
        self.shortest.copy_(length.where(dies & ((self.shortest == 0) | (length < self.shortest)), self.shortest))
        survives = (self.shortest > 0) & is_known & (length > 3 * self.shortest)

        even = rewards / steps.clamp(min=1) * (1 - self.gamma**length) * self.steps
        start, end = first_values / episodes.clamp(min=1), last_values / episodes.clamp(min=1)
        beyond_score = (length > 2 * self.steps) & (start - even > deviation.maximum(2 * even.abs()))
        beyond_end = (length > self.steps) & (terminations == 0) & (start - end > 2 * deviation.maximum(end.abs()))
        misleads = is_known & (beyond_score | beyond_end)
        # For a whole episode, since in a policy that improves fast, the newest starts are worth more than old steps.
        self.misled.copy_((self.misled + played.shape[1]) * misleads)
        for_survival = survives * (length / 2).clamp(max=SURVIVAL_HORIZON)
        wanted = torch.where(self.misled > length, LONG_EPISODES * length, for_survival)
        self.steps.copy_(self.steps.where(self.lengthened, self.steps.maximum(wanted)))

    def level_error(self, value: Tensor, data: Columns, context: Context) -> Tensor:
        """What all values lack for their mean TD error to be 0, once the horizon is `lengthened`, and until then 0.

        Left to the critic, they would climb for the whole run, and that drift would drown the differences between them.
        """
        played, reward, discount = (data[name][:, :-1] for name in ("played", "reward", "discount"))
        errors = (reward + self.gamma * discount * value[:, 1:] - value[:, :-1]) * played
        error, count = context.sum_over_learners(torch.stack([errors.double().sum(), played.double().sum()]))
        continues = 1 - self.sums[4] / self.sums[0].clamp(min=1)
        lacking: Tensor = error / count.clamp(min=1) / (1 - self.gamma * continues)
        return self.lengthened * lacking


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
