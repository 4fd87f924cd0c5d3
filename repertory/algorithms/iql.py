"""Implicit Q-learning (Kostrikov et al., 2022), which improves on a data set's policy and values only its actions.

The continuous policy is SAC's network and the discrete one has PPO's names, so those can start from it.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, cast

import torch
from msgspec import Meta
from msgspec.structs import replace
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.choices import Choice, Trials, Values
from protocol.interfaces.clock import Clock
from protocol.interfaces.inputs import Input, network_input, tensors_of
from protocol.interfaces.job import Columns, Context, Loss, Outcome, Read, Update
from protocol.interfaces.task import Cut, Task
from protocol.interfaces.tensor_policy import Noise, Output, TensorPolicy
from protocol.settings import Schedule, Settings
from protocol.tables import Batch, TableSpec
from repertory.algorithms.sac import TABLE, ActorCriticSettings, SACActor, TwinCritic, with_logged
from repertory.estimators.targets import n_step
from repertory.networks.bodies import full_precision
from repertory.networks.distributions import ActionDistribution
from repertory.networks.heads import ActionHead, PerAction
from repertory.networks.normalizers import statistics_due
from repertory.networks.target import follow, frozen_copy

MAX_WEIGHT = 100.0  # of an action in the policy's loss
OWN_STEP = 0.45  # of `uphill_step`, for actions that the policy played. Those steps add up, and whole ones overshoot
SHORTEST_HORIZON, LONGEST_HORIZON = 20, 1000  # steps
# Target critics carry values back by one horizon in this many updates. Faster ones let the expectile inflate them.
UPDATES_PER_HORIZON = 1200
LOWEST_TARGET_RATE, HIGHEST_TARGET_RATE = 0.05, 0.5


class IQLSettings(ActorCriticSettings, frozen=True):
    expectile: Annotated[
        float,
        Meta(
            ge=0.5,
            lt=1,
            description="Expectile of the logged actions' values that a state's value learns (the paper's tau). 0.5 "
            "gives their mean, and near 1 the best.",
        ),
    ] = 0.7
    advantage_weight: Annotated[
        float,
        Meta(
            ge=0,
            le=100,
            description="The policy gives each action the weight exp(this times its advantage), in units of the "
            "batch's root mean square advantage (the paper's beta). 0 is cloning.",
        ),
    ] = 6.0
    uphill_step: Annotated[
        float,
        Meta(
            ge=0,
            lt=1,
            description="A continuous policy imitates each logged action after a step up the critics' slope, of this "
            "many of its own standard deviations. 0 is the paper's, which cannot lead beyond the logged actions.",
        ),
    ] = 0.5


def expectile_loss(difference: Tensor, expectile: float) -> Tensor:
    """The square of each `difference`, weighted by `expectile` where it is positive and otherwise by the rest of 1."""
    return torch.where(difference > 0, expectile, 1 - expectile) * difference.square()


class ContinuousActor(SACActor):
    def imitation_loss(self, observation: Input, action: Tensor, legal: Tensor | None) -> Tensor:
        """[batch]: the negative log-likelihood under a Gaussian around the squashed mean.

        The mean's gradient is that of unit variance, or states whose actions vary little would drown out the others.
        """
        mean, log_std = self(observation)
        error = (action - mean.tanh()).square()
        scatter = error.detach() * (-2 * log_std).exp() / 2 + log_std
        of_std = (2 * log_std).exp().detach() * scatter
        return cast(Tensor, (error / 2 + of_std - of_std.detach()).sum(-1))

    def moved(self, observation: Input, action: Tensor, slope: Tensor, deviations: float) -> Tensor:
        """`action`, moved along `slope`. The step is as small as the logs' scatter, beyond which critics only guess."""
        direction = slope / slope.square().mean(1, keepdim=True).sqrt().clamp(min=1e-12)
        log_std: Tensor = self(observation)[1]
        return (action + deviations * log_std.exp() * direction).clamp(-1, 1)


class DiscreteActor(nn.Module):
    def __init__(self, task: Task, settings: IQLSettings) -> None:
        super().__init__()
        self.normalizer = settings.observation_normalizer(task)
        self.reward_normalizer = settings.reward_normalizer(settings.gamma)
        self.body = settings.body_for(task)
        self.head = ActionHead(task, self.body.features, body=self.body)

    def forward(self, observation: Input, legal: Tensor | None) -> ActionDistribution:
        return cast(ActionDistribution, self.head(self.body(observation), legal))

    def imitation_loss(self, observation: Input, action: Tensor, legal: Tensor | None) -> Tensor:
        return -self.forward(observation, legal).log_probability(action)


Actor = ContinuousActor | DiscreteActor


class DiscreteCritic(nn.Module):
    """As `TwinCritic`, with an output for each action."""

    def __init__(self, task: Task, settings: IQLSettings) -> None:
        super().__init__()
        bodies = [replace(settings, hidden=settings.critic_hidden).body_for(task) for _ in range(2)]
        self.trunks = nn.ModuleList(bodies)
        self.heads = nn.ModuleList(
            PerAction(task, body, body.common, level=True)
            if body.per_action
            else nn.Linear(body.features, task.actions)
            for body in bodies
        )

    def forward(self, observation: Input, action: Tensor) -> Tensor:
        values = [full_precision(head, body(observation)) for body, head in zip(self.trunks, self.heads, strict=True)]
        return torch.cat([own.gather(1, action.long()[:, None]) for own in values], 1)


class StateValue(nn.Module):
    def __init__(self, task: Task, settings: IQLSettings) -> None:
        super().__init__()
        self.body = replace(settings, hidden=settings.critic_hidden).body_for(task.for_critic)
        self.head = nn.Linear(self.body.common, 1)

    def forward(self, observation: Input) -> Tensor:
        return full_precision(self.head, self.body(observation)[:, : self.body.common])[:, 0]


class IQL(Algorithm[IQLSettings]):
    settings_type = IQLSettings
    takes_indices = True
    fits_any_rows = True
    continuous = True
    squashes_actions = True
    mixed_precision = True
    stateless = True
    samples = True
    validates = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "algorithm.hidden": [128, 128],  # these two are SAC's
        "algorithm.layer_norm": True,
        "algorithm.muon": 2,
        "algorithm.gamma": 0.995,  # for a run without a data set
        "algorithm.n_step": 1,  # longer returns hold later actions' luck, which critics learn by heart from few logs
        "algorithm.target_rate": LOWEST_TARGET_RATE,
        "algorithm.normalize_observations": True,
        "algorithm.normalize_rewards": True,
        "actors.count": 0,
        "actors.environments": 4,
        "replay.capacity": 1_000_000,
        "replay.samples_per_insert": 256,
        "learner.batch_size": 256,
        "learner.learning_rate": {"start": 1e-3, "end": 0},
        "learner.precision": "float32",
        "learner.publish_every": 25,
        "evaluation.share": 0.05,
        "stop.updates": 12_000,
    }
    # At the usual rate, its score would first fall by half.
    fine_tuning: ClassVar[Values] = {"learner.learning_rate": Schedule(start=1e-4, end=0)}

    def __init__(self, settings: IQLSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        self._actor_name = "actor" if task.continuous else "network"

    def choices(self, trials: Trials) -> list[Choice]:
        """A horizon of half a logged episode. A shorter one gives up survival for speed, and a longer the reverse."""
        if not (length := trials.logged_episode_length()):
            return []
        horizon = min(max(length / 2, SHORTEST_HORIZON), LONGEST_HORIZON)
        rate = min(max(horizon / UPDATES_PER_HORIZON, LOWEST_TARGET_RATE), HIGHEST_TARGET_RATE)
        values = {"algorithm.gamma": round(1 - 1 / horizon, 4), "algorithm.target_rate": round(rate, 2)}
        return [Choice(values, f"The data set's episodes have {length:,.0f} steps on average")]

    @property
    def cut(self) -> Cut:
        return self.settings.cut(self.task)

    def networks(self) -> nn.ModuleDict:
        actor = (ContinuousActor if self.task.continuous else DiscreteActor)(self.task, self.settings)
        return nn.ModuleDict({self._actor_name: actor, "value": StateValue(self.task, self.settings)})

    def tables(self) -> dict[str, TableSpec]:
        return {TABLE: self.table(self.task.row_fields())}

    def tensor_policy(self, networks: nn.ModuleDict, exploring: bool) -> "IQLPolicy":
        return IQLPolicy(cast(Actor, networks[self._actor_name]), networks["value"])

    def jobs(self, networks: nn.ModuleDict) -> dict[str, "IQLJob"]:
        read = self.settings.read(self.task, self.run.learner.batch_size)
        actor, value = cast(Actor, networks[self._actor_name]), cast(StateValue, networks["value"])
        return {"iql": IQLJob(actor, value, self.task, self.settings, read)}


class IQLPolicy(TensorPolicy):
    """Takes the most likely action, or while exploring samples one."""

    def __init__(self, actor: Actor, value: nn.Module) -> None:
        super().__init__()
        self.actor = actor
        self.value = value

    def forward(self, observation: Input, legal: Tensor | None, state: Tensor, noise: Noise | None) -> Output:
        actor = self.actor
        observation = actor.normalizer(observation)
        estimates = {"value": lambda: self.value(observation) * actor.reward_normalizer.scale}
        if isinstance(actor, ContinuousActor):
            return Output(actor.sample(observation)[0] if noise else actor.mode(observation), estimates=estimates)
        distribution = actor(observation, legal)
        action = distribution.sample() if noise else distribution.mode()
        return Output(action, estimates=estimates | {"probabilities": distribution.probabilities})


class IQLJob:
    """The learner's job: one step of the state value, the critics and the policy, which share no parameter."""

    def __init__(self, actor: Actor, value: StateValue, task: Task, settings: IQLSettings, read: Read) -> None:
        self._actor = actor
        self._value = value
        self._task = task
        self._settings = settings
        self.critic = TwinCritic(task, settings) if task.continuous else DiscreteCritic(task, settings)
        self.target = frozen_copy(self.critic)
        trunks = [layer for trunk in self.critic.trunks for layer in trunk.children()]
        optimizers = settings.optimizers(
            nn.ModuleList([actor, value, self.critic]), [*actor.body, *value.body, *trunks]
        )
        self._update = Update(self.loss, optimizers)
        self.reads = {TABLE: read}
        self.state: dict[str, nn.Module | Optimizer] = {"critic": self.critic, "target": self.target, **optimizers}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        data = with_logged(batches[TABLE])
        if statistics_due(context):
            context.compute(self._count_observations, data)
        return Outcome(context.apply(self._update, {**data, **context.compute(self._prepare, data)}).metrics)

    def validate(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Columns:
        return context.compute(self._losses_alone, with_logged(batches[TABLE]))

    def _count_observations(self, data: Columns, context: Context) -> Columns:
        self._actor.normalizer.update(network_input(self._task, data)[:, 0], context)
        return {}

    def _prepare(self, data: Columns, context: Context) -> Columns:
        follow(self.target, self.critic, self._settings.target_rate)
        self._actor.reward_normalizer.update(data["reward"], data["discount"], data["last"], context)
        return self.targets(data, context)

    def _losses_alone(self, data: Columns, context: Context) -> Columns:
        metrics = self.loss({**data, **self.targets(data, context)}, context.clock).metrics
        return {name: metric for name, metric in metrics.items() if name.endswith("loss")}

    def targets(self, data: Columns, context: Context) -> Columns:
        """The normalised observations, and for each item the two targets, the action to imitate and its weight."""
        settings = self._settings
        observations = self._actor.normalizer(network_input(self._task, data))
        value, next_value = self._value(observations.flatten(0, 1)).view(-1, 2).unbind(1)
        action_value, imitated = self._value_and_improve(observations[:, 0], data["action"], data["logged"])
        reward = self._actor.reward_normalizer(data["reward"])
        reward_sum, bootstrap_discount = n_step(reward, data["discount"], data["last"], settings.gamma)
        advantage = action_value - value
        squares, count = context.sum_over_learners(torch.stack([advantage.square(), torch.ones_like(value)]).sum(1))
        exponent = settings.advantage_weight * advantage / (squares / count).sqrt().clamp(min=1e-12)
        return {
            **tensors_of(observations),
            "value_target": action_value,
            "critic_target": reward_sum + bootstrap_discount * next_value,
            "imitated": imitated,
            "weight": exponent.clamp(max=math.log(MAX_WEIGHT)).exp(),
        }

    def _value_and_improve(self, observation: Input, action: Tensor, logged: Tensor) -> tuple[Tensor, Tensor]:
        """The lower target critic's value of each action, and the action after its `uphill_step`."""
        if not (isinstance(self._actor, ContinuousActor) and self._settings.uphill_step):
            return self.target(observation, action).amin(1), action
        with torch.enable_grad():
            varied = action.detach().requires_grad_()
            values = self.target(observation, varied)
            (slope,) = torch.autograd.grad(values.sum(), varied)
        moved = self._actor.moved(observation, action, slope, self._settings.uphill_step)
        return values.detach().amin(1), torch.where(logged[:, None], moved, action.lerp(moved, OWN_STEP))

    def loss(self, data: Columns, clock: Clock) -> Loss:
        observation = network_input(self._task, data)[:, 0]
        action_values = self.critic(observation, data["action"])
        shortfall = data["value_target"] - self._value(observation)
        policy_losses = data["weight"] * self._actor.imitation_loss(observation, data["imitated"], data.get("legal"))
        losses = {
            "value_loss": expectile_loss(shortfall, self._settings.expectile).mean(),
            "critic_loss": (action_values - data["critic_target"][:, None]).square().mean(),
            "policy_loss": policy_losses.mean(),
        }
        return Loss(torch.stack(list(losses.values())).sum(), losses | {"mean_q": action_values.mean()})
