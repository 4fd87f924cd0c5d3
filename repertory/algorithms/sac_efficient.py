"""SAC for few steps, with the critics of XQC (Palenicek et al., 2026) and FlashSAC's last RMS norm.

The critics have batch normalisation, weights of unit norm, and a distribution of returns. The policy is SAC's.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, cast

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional

from protocol.interfaces.choices import Choice, Trials
from protocol.interfaces.clock import Clock
from protocol.interfaces.inputs import Input, network_input
from protocol.interfaces.job import Columns, Context, Loss
from protocol.interfaces.task import Task
from repertory.algorithms.sac import SAC, SACJob, SACSettings
from repertory.algorithms.spare_time import spare_time_choices
from repertory.estimators.targets import n_step, project
from repertory.networks.bodies import full_precision
from repertory.networks.stacking import stacked

ATOMS = 101
VALUE_LIMIT = 5.0  # of the atoms, in units of the return's root mean square
# The atoms spread out while targets pass this share of their range, since a clipped return would change the policy.
FULL = 0.6
GROWTH, SHRINKAGE = 1.002, 0.9999  # of that range in an update, slow enough for the critics to keep up
MAX_INITIAL_PENALTY = 7  # how far an atom's first logit may lie below that of the atom at 0
STATISTICS_RATE = 0.01
NORM_EPSILON = 1e-5
# For a GPU. The policy and the rates stay ours, since with the paper's this preset needs more steps.
PUBLISHED_CRITICS = (512,) * 4
PUBLISHED_UPDATES_PER_STEP = 2


class Critique(NamedTuple):
    features: Tensor  # [2, batch, width]: what each critic's head takes
    moments: Tensor  # [2, 2, 1, units]: the batch's mean and variance at all of each critic's normalised units


class TwinBatchNorm(nn.Module):
    """Batch normalisation (Ioffe and Szegedy, 2015) of [2, batch, width], for two critics at once."""

    moments: Tensor  # [2, 2, 1, width]: the running mean and variance

    def __init__(self, width: int, shifts: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, 1, width))
        self.bias = nn.Parameter(torch.zeros(2, 1, width), requires_grad=shifts)
        self.register_buffer("moments", torch.stack([torch.zeros(2, 1, width), torch.ones(2, 1, width)]))

    def forward(self, values: Tensor, by_batch: bool) -> tuple[Tensor, Tensor]:
        """Also returns the moments that it went by. It changes no buffer."""
        values = values.float()
        mean, variance = self.moments
        if by_batch:
            mean = values.mean(1, keepdim=True)
            variance = (values - mean).square().mean(1, keepdim=True)
        normalized = (values - mean) * (self.weight * (variance + NORM_EPSILON).rsqrt()) + self.bias
        return normalized, torch.stack([mean, variance]).detach()


class DistributionalCritic(nn.Module):
    """Two critics on one encoder, each of which gives probabilities to the returns in `support`."""

    spread: Tensor  # by which the support is wider than VALUE_LIMIT
    spread_for_rewards: Tensor  # how much of that single rewards have needed

    def __init__(self, task: Task, settings: SACSettings) -> None:
        super().__init__()
        self.encoder = replace(settings, hidden=()).body_for(task.for_critic)
        widths = (self.encoder.features + task.actions, *settings.critic_hidden)
        # The next norm would undo a shift of the inputs, so its gradient would be only rounding error.
        self.norms = nn.ModuleList(TwinBatchNorm(width, shifts=depth > 0) for depth, width in enumerate(widths))
        self.trunks = nn.ModuleList(
            nn.ModuleList(nn.Linear(*sizes, bias=False) for sizes in pairwise(widths)) for _ in range(2)
        )
        self.gain = nn.Parameter(torch.ones(2, 1, widths[-1]))
        self.heads = nn.ModuleList(nn.Linear(widths[-1], ATOMS) for _ in range(2))
        # Start narrow. A wide distribution shrinks only by the discount, and until then a reward hardly changes it.
        for head in cast(list[nn.Linear], self.heads):
            head.bias.data.copy_(-(torch.arange(ATOMS) - ATOMS // 2).abs().clamp(max=MAX_INITIAL_PENALTY))
        self.register_buffer("spread", torch.ones(()))
        self.register_buffer("spread_for_rewards", torch.ones(()))
        self.to_unit_norm()

    @property
    def support(self) -> Tensor:
        return self.spread * torch.linspace(-VALUE_LIMIT, VALUE_LIMIT, ATOMS, device=self.spread.device)

    def critique(self, observation: Input, action: Tensor, by_batch: bool) -> Critique:
        inputs = torch.cat([self.encoder(observation), action], 1)
        features, moments = self.norms[0](inputs.expand(2, -1, -1), by_batch)
        all_moments = [moments]
        for *layers, norm in zip(*cast(list[list[nn.Module]], self.trunks), self.norms[1:], strict=True):
            features, moments = norm(stacked([[layer] for layer in layers], features), by_batch)
            features = features.relu()
            all_moments.append(moments)
        return Critique(features, torch.cat(all_moments, -1))

    def logits(self, features: Tensor) -> Tensor:
        """[2, batch, atoms]."""
        features = self.gain * features * (features.square().mean(-1, keepdim=True) + NORM_EPSILON).rsqrt()
        return torch.stack([full_precision(head, own) for head, own in zip(self.heads, features, strict=True)])

    def means(self, probabilities: Tensor) -> Tensor:
        return (probabilities * self.support).sum(-1)

    def forward(self, observation: Input, action: Tensor) -> Tensor:
        """Both critics' values, [batch, 2], under the running statistics."""
        return self.means(self.logits(self.critique(observation, action, by_batch=False).features).softmax(-1)).T

    @torch.no_grad()
    def to_unit_norm(self) -> None:
        """Scale each unit's weights to length 1, so that the learning rate keeps its effect as training goes on."""
        for layer in (*self.trunks.modules(), *self.heads):
            if isinstance(layer, nn.Linear):
                layer.weight.copy_(functional.normalize(layer.weight, dim=1))

    def track(self, moments: Tensor) -> None:
        """Move the running statistics towards the moments of a `Critique`."""
        norms = cast(list[TwinBatchNorm], list(self.norms))
        for norm, own in zip(norms, moments.split([norm.weight.shape[-1] for norm in norms], -1), strict=True):
            norm.moments.lerp_(own, STATISTICS_RATE)


class DistributionalJob(SACJob):
    critic: DistributionalCritic
    target: DistributionalCritic

    def train_critics(self, columns: Columns, context: Context) -> Loss:
        loss = super().train_critics(columns, context)
        context.compute(self._settle, loss.columns)
        return loss

    def critic_loss(self, data: Columns, clock: Clock) -> Loss:
        """Each item's pair and the following one pass as one batch, so that both are normalised alike."""
        reward = self._actor.reward_normalizer(data["reward"])
        reward_sum, bootstrap_discount = n_step(reward, data["discount"], data["last"], self._settings.gamma)
        # What follows a termination must enter no statistic, so the item's own observation stands in for it.
        goes_on = (bootstrap_discount != 0).long()
        items = torch.arange(len(goes_on), device=goes_on.device)[:, None]
        observations = network_input(self._task, data)[items, torch.stack([torch.zeros_like(goes_on), goes_on], 1)]
        with torch.no_grad():
            next_action, log_probability = self._actor.sample(observations[:, 1])
        pairs = observations.flatten(0, 1), torch.stack([data["action"], next_action], 1).flatten(0, 1)
        with torch.no_grad():
            following = self.target.critique(*pairs, by_batch=True).features[:, 1::2]
            probabilities = self.target.logits(following).softmax(-1)
            means = self.target.means(probabilities)
            lower = torch.where((means[0] <= means[1])[:, None], probabilities[0], probabilities[1])
            soft_values = self.target.support - self.temperature * log_probability[:, None]
            returns = reward_sum[:, None] + bootstrap_discount[:, None] * soft_values
            target = project(lower, returns, self.critic.support)
            largest = torch.stack([reward_sum, (lower * returns).sum(-1)]).abs().amax(1)
        features, moments = self.critic.critique(*pairs, by_batch=True)
        log_probabilities = self.critic.logits(features[:, 0::2]).log_softmax(-1)
        loss = -(target * log_probabilities).sum(-1).mean()
        # Cross-entropy hardly minds an error in a rare, far atom, though that can decide the mean.
        values = self.critic.means(log_probabilities.exp())
        loss = loss + (self.critic.spread_for_rewards - 1) * (values - self.critic.means(target)).square().mean()
        return Loss(loss, {"critic_loss": loss, "mean_q": values.mean()}, {"moments": moments, "largest": largest})

    def _settle(self, found: Columns, context: Context) -> Columns:
        """After a step of the critics: restore their norms, and follow the batch's statistics and its targets' size."""
        critic, moments = self.critic, found["moments"]
        critic.to_unit_norm()
        critic.track(context.sum_over_learners(moments) / context.sum_over_learners(moments.new_ones(())))
        for_rewards, for_returns = context.max_over_learners(found["largest"]) / (FULL * VALUE_LIMIT)
        gradual = for_returns.clamp(SHRINKAGE * critic.spread, GROWTH * critic.spread)
        critic.spread.copy_(gradual.maximum(for_rewards).clamp(min=1))
        critic.spread_for_rewards.copy_((SHRINKAGE * critic.spread_for_rewards).maximum(for_rewards).clamp(min=1))
        return {}


class EfficientSAC(SAC):
    critic_type = DistributionalCritic
    job_type = DistributionalJob
    defaults: ClassVar[Mapping[str, Any]] = {
        **SAC.defaults,
        "algorithm.critic_hidden": [128, 128, 128],
        "algorithm.muon": 0,
        "algorithm.n_step": 2,
        "algorithm.target_rate": 0.03,  # with few updates, this and the learning rate must be well above the paper's
        "algorithm.extra_entropy": 0,
        "algorithm.temperature_rate": 1,
        "algorithm.initial_temperature": 0.01,
        "algorithm.target_entropy": -0.5,
        "algorithm.chunk_length": 10,
        "actors.environments": 1,  # so that few steps still see many starts
        "replay.min_size": 1_500,
        "replay.samples_per_insert": 128,
        "learner.batch_size": 128,
        "learner.learning_rate": {"start": 3e-3, "end": 1e-4},
        "stop.steps": 50_000,
    }

    def choices(self, trials: Trials) -> list[Choice]:
        choices = super().choices(trials)
        ratio = self.run.replay.samples_per_insert
        if trials.learns_on_gpu():
            ratio = PUBLISHED_UPDATES_PER_STEP * self.run.learner.batch_size
            sizes = {} if self.run.learner.init_from else {"algorithm.critic_hidden": PUBLISHED_CRITICS}
            choices.append(Choice({**sizes, "replay.samples_per_insert": ratio}, "The learner has a GPU"))
        return choices + spare_time_choices(self.run, trials, ratio)
