"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature, n-step returns and a delayed policy."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, cast

import torch
from msgspec import Meta
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from repertory.extend import (
    Adam,
    Algorithm,
    Batch,
    Choice,
    Clock,
    Columns,
    Context,
    Cut,
    Explore,
    HeldNoise,
    Hindsight,
    Input,
    InputError,
    Loss,
    Noise,
    NormalizedBodySettings,
    Outcome,
    Output,
    Policy,
    Read,
    Schedule,
    Settings,
    TableSpec,
    Task,
    TensorPolicy,
    Trials,
    Update,
    Window,
    exploration_choices,
    follow,
    frozen_copy,
    full_precision,
    held_noise_steps,
    hindsight_choices,
    hindsight_goals,
    n_step,
    network_input,
    stacked,
    statistics_due,
    tensors_of,
)

TABLE = "steps"
LOG_STD_RANGE = (-5.0, 2.0)
UNIFORM_ENTROPY = math.log(2)  # of an action between -1 and 1, which no policy exceeds
MAX_DELAY_SHARE = 0.1  # of the budget, after which the policy learns whatever `policy_delay` is
# New critics know nothing of the trained policy, and then little of other actions. So it waits, and then moves slowly.
FINE_TUNING: dict[str, Any] = {
    "algorithm.extra_entropy": 0,
    "algorithm.initial_temperature": 1e-3,
    "algorithm.policy_delay": 3000,
    "algorithm.policy_rate": 0.1,
    "algorithm.imitation": Schedule(start=0.06, end=0.005, over=0.3),
    "algorithm.n_step": 5,
    "algorithm.target_rate": 0.1,
}
HORIZONS = (100, 500)  # the range, in steps, for fine-tuning. A short one would trade the logs' survival for speed


class ActorCriticSettings(NormalizedBodySettings, frozen=True):
    gamma: Annotated[float, Meta(ge=0, le=1, description="Discount factor.")] = 0.99
    n_step: Annotated[int, Meta(ge=1, le=256, description="Rewards that a target sums before it bootstraps.")] = 3
    critic_hidden: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=65_536)], ...],
        Meta(description="Widths of the dense layers of each of the two critics. `hidden` is the policy's."),
    ] = (128, 128)
    target_rate: Annotated[
        float, Meta(gt=0, le=1, description="Fraction by which each update moves the target critics (Polyak's tau).")
    ] = 0.01
    chunk_length: Annotated[int, Meta(ge=1, le=65_536, description="Steps that an actor plays between sends.")] = 25

    def cut(self, task: Task) -> Cut:
        return Cut(self.chunk_length, before=task.history - 1, after=self.n_step)

    def read(self, task: Task, count: int) -> Read:
        """Each item's action and any mask, the n rewards after it, and the observations before and after those."""
        windows = dict.fromkeys(("reward", "discount", "last"), Window(tuple(range(self.n_step)), mask=False))
        fields = ["action", "legal"] if task.masked else ["action"]
        return Read(TABLE, count, fields, windows | task.observation_windows((0, self.n_step)))


class SACSettings(ActorCriticSettings, frozen=True):
    policy_period: Annotated[
        int, Meta(ge=1, le=1000, description="Updates of the critics for each step of the policy and the temperature.")
    ] = 2
    policy_delay: Annotated[
        int, Meta(ge=0, description="Updates of the critics before the policy's first, within a tenth of the budget.")
    ] = 0
    policy_rate: Annotated[
        float, Meta(gt=0, le=1e4, description="Learning rate of the policy, as a multiple of the run's.")
    ] = 1.0
    imitation: Annotated[
        Schedule,
        Meta(description="Weight of the squared distance from the policy's actions to those that its actors played."),
    ] = Schedule(start=0, end=0)
    initial_temperature: Annotated[
        float, Meta(gt=0, le=1000, description="Initial weight of the entropy bonus (the paper's alpha).")
    ] = 0.1
    temperature_rate: Annotated[
        float,
        Meta(ge=0, le=1e4, description="Learning rate of the temperature's logarithm, as a multiple of the run's."),
    ] = 3.0
    target_entropy: Annotated[
        float,
        Meta(ge=-100, le=0.69, description="Entropy that the temperature steers the policy to, per action dimension."),
    ] = -1.0
    extra_entropy: Annotated[
        Schedule,
        Meta(
            description="Fraction, below 1, of the way from `target_entropy` to a uniform policy's entropy by which "
            "the target is raised. Starting high keeps the policy from settling on the first behaviour that pays."
        ),
    ] = Schedule(start=0.97, end=0, over=0.15)
    held_noise: HeldNoise = "auto"
    hindsight: Hindsight = "auto"


def with_logged(batch: Batch[Tensor]) -> Columns:
    """The batch's data, and `logged`: whether each item is the data set's, whose ids are negative."""
    return {**batch.data, "logged": torch.from_numpy(batch.ids < 0).to(batch.probability.device, non_blocking=True)}


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the action tanh(mean + std * noise), [batch, size], and its log-density, [batch] (appendix C)."""
    unsquashed = mean + log_std.exp() * noise
    gaussian = -noise.square() / 2 - log_std - math.log(math.tau) / 2
    # log(1 - tanh(x)^2), in a form that stays finite for large x.
    log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
    return unsquashed.tanh(), (gaussian - log_slope).sum(-1)


class SACActor(nn.Module):
    """The policy: a Gaussian, squashed by tanh. It also holds the normalisers, which are published with it."""

    def __init__(self, task: Task, settings: ActorCriticSettings) -> None:
        super().__init__()
        self.normalizer = settings.observation_normalizer(task)
        self.reward_normalizer = settings.reward_normalizer(settings.gamma)
        self.body = settings.body_for(task)
        self.head = nn.Linear(self.body.features, 2 * task.actions)
        for parameter in self.head.parameters():  # the first policy is then near uniform, whatever it observes
            parameter.data.mul_(0.01)

    def forward(self, observation: Input) -> tuple[Tensor, Tensor]:
        """The Gaussian's mean and log standard deviation, each [batch, size], for a normalised observation."""
        mean, unbounded = full_precision(self.head, self.body(observation)).chunk(2, -1)
        low, high = LOG_STD_RANGE
        return mean, low + (high - low) * (unbounded + math.log(-low / high)).sigmoid()  # 0 for an output of 0

    def sample(self, observation: Input, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A reparameterised action, and its log-density."""
        mean, log_std = self(observation)
        return squashed_sample(mean, log_std, torch.randn_like(mean) if noise is None else noise)

    def mode(self, observation: Input) -> Tensor:
        mean: Tensor = self(observation)[0]
        return mean.tanh()


class TwinCritic(nn.Module):
    """Two action-value functions on one encoder, which for vectors only flattens them. It sees privileged parts."""

    def __init__(self, task: Task, settings: ActorCriticSettings) -> None:
        super().__init__()
        self.encoder = replace(settings, hidden=()).body_for(task.for_critic)
        self.trunks = nn.ModuleList()
        self.heads = nn.ModuleList()
        for _ in range(2):
            trunk, inputs = nn.Sequential(), self.encoder.features + task.actions
            for width in settings.critic_hidden:
                trunk.append(nn.Linear(inputs, width))
                if settings.layer_norm:
                    trunk.append(nn.LayerNorm(width))
                trunk.append(nn.Tanh() if settings.activation == "tanh" else nn.ReLU(inplace=True))
                inputs = width
            self.trunks.append(trunk)
            self.heads.append(nn.Linear(inputs, 1))

    def forward(self, observation: Input, action: Tensor) -> Tensor:
        """Both critics' values, [batch, 2]."""
        inputs = torch.cat([self.encoder(observation), action], 1)
        features = stacked(cast(list[list[nn.Module]], self.trunks), inputs.expand(2, -1, -1))
        return torch.cat([full_precision(head, own) for head, own in zip(self.heads, features, strict=True)], 1)


class SACPolicy(TensorPolicy):
    """Samples actions while collecting, and takes the squashed mean in evaluation."""

    def __init__(self, actor: SACActor, critic: nn.Module | None, held_steps: Schedule | None) -> None:
        super().__init__()
        self.held_steps = held_steps
        self.actor = actor
        self.critic = critic  # only a loaded agent's policy has it

    def forward(self, observation: Input, legal: Tensor | None, state: Tensor, noise: Noise | None) -> Output:
        observation = self.actor.normalizer(observation)
        action = self.actor.sample(observation, noise.held)[0] if noise else self.actor.mode(observation)
        return Output(action, estimates={"value": lambda: self._value(observation, action)})

    def _value(self, observation: Input, action: Tensor) -> Tensor:
        """The lower critic's. It includes the later entropy bonuses."""
        if self.critic is None:
            raise InputError("this checkpoint of SAC holds only its policy. `latest` also has the critics")
        return cast(Tensor, self.critic(observation, action).amin(1) * self.actor.reward_normalizer.scale)


class SACJob:
    """The learner's job: a step of the critics, and every `policy_period` updates one of the policy and temperature."""

    def __init__(self, actor: SACActor, critic: nn.Module, task: Task, settings: SACSettings, read: Read) -> None:
        self._actor = actor
        self._task = task
        self._settings = settings
        self._imitates = bool(settings.imitation.start or settings.imitation.end)
        self.critic = critic
        self.target = frozen_copy(self.critic)
        self._temperature = nn.ParameterDict({"log": nn.Parameter(torch.tensor(settings.initial_temperature).log())})
        critic_optimizers = settings.optimizers(critic, critic.get_submodule("trunks").modules(), "critic-")
        policy_optimizers = settings.optimizers(actor, actor.body, "policy-")
        for optimizer in policy_optimizers.values():
            optimizer.param_groups[0]["learning_rate_scale"] = settings.policy_rate
        # Its own clipping, so that the temperature's gradient does not count towards the policy's norm.
        policy_optimizers["policy-temperature"] = Adam(
            self._temperature.parameters(), learning_rate_scale=settings.temperature_rate, max_grad_norm=0
        )
        self._critic_update = Update(self.critic_loss, critic_optimizers)
        self._policy_update = Update(self.policy_loss, policy_optimizers)
        self.reads = {TABLE: read}
        self.state: dict[str, nn.Module | Optimizer] = {
            "critic": self.critic,
            "target": self.target,
            "temperature": self._temperature,
            **critic_optimizers,
            **policy_optimizers,
        }

    @property
    def temperature(self) -> Tensor:
        log_temperature: Tensor = self._temperature["log"]
        return log_temperature.detach().exp()

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        data = with_logged(batches[TABLE]) if self._imitates else batches[TABLE].data
        if statistics_due(context):
            context.compute(self._count_observations, data)
        columns = {**data, **context.compute(self._prepare, data)}
        metrics = self.train_critics(columns, context).metrics
        waits = context.steps < self._settings.policy_delay and context.progress < MAX_DELAY_SHARE
        if context.steps % self._settings.policy_period == 0 and not waits:
            metrics = {**metrics, **context.apply(self._policy_update, columns).metrics}
        return Outcome(metrics)

    def train_critics(self, columns: Columns, context: Context) -> Loss:
        return context.apply(self._critic_update, columns)

    def _count_observations(self, data: Columns, context: Context) -> Columns:
        self._actor.normalizer.update(network_input(self._task, data)[:, 0], context)
        return {}

    def _prepare(self, data: Columns, context: Context) -> Columns:
        """Move the target critics and the rewards' scale, and give the normalised observations."""
        follow(self.target, self.critic, self._settings.target_rate)
        self._actor.reward_normalizer.update(data["reward"], data["discount"], data["last"], context)
        return tensors_of(self._actor.normalizer(network_input(self._task, data)))

    def critic_loss(self, data: Columns, clock: Clock) -> Loss:
        """`data` has normalised observations, [batch, 2, history, *frame]: the item's, and the one n steps later."""
        observations = network_input(self._task, data)
        values = self.critic(observations[:, 0], data["action"])
        loss = (values - self.targets(data, observations[:, 1])[:, None]).square().mean()
        return Loss(loss, {"critic_loss": loss, "mean_q": values.mean()})

    @torch.no_grad()
    def targets(self, data: Mapping[str, Tensor], following: Input) -> Tensor:
        """The critics' targets, [batch]: n rewards, then the soft value of the observation `following` them."""
        reward = self._actor.reward_normalizer(data["reward"])
        reward_sum, bootstrap_discount = n_step(reward, data["discount"], data["last"], self._settings.gamma)
        action, log_probability = self._actor.sample(following)
        soft_value: Tensor = self.target(following, action).amin(1) - self.temperature * log_probability
        return reward_sum + bootstrap_discount * soft_value

    def policy_loss(self, data: Columns, clock: Clock) -> Loss:
        observation = network_input(self._task, data)[:, 0]
        action, log_probability = self._actor.sample(observation)
        value = self.critic(observation, action).amin(1)
        temperature = self.temperature
        policy_loss = (temperature * log_probability - value).mean()
        if self._imitates:
            distance = ((self._actor.mode(observation) - data["action"]).square().sum(-1) * ~data["logged"]).mean()
            policy_loss = policy_loss + clock.at(self._settings.imitation) * distance
        entropy = -log_probability.detach().mean()
        lowest = self._settings.target_entropy
        target = lowest + clock.at(self._settings.extra_entropy) * (UNIFORM_ENTROPY - lowest)
        temperature_loss = self._temperature["log"] * (entropy - target * self._task.actions)
        metrics = {"policy_loss": policy_loss, "entropy": entropy, "temperature": temperature}
        return Loss(policy_loss + temperature_loss, metrics)  # they share no parameter, so one step serves both


class SAC(Algorithm[SACSettings]):
    settings_type = SACSettings
    critic_type: ClassVar[type[nn.Module]] = TwinCritic
    job_type: ClassVar[type[SACJob]] = SACJob
    takes_indices = True
    takes_privileged = True
    fits_any_rows = True
    continuous = True
    squashes_actions = True
    mixed_precision = True
    stateless = True
    samples = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "algorithm.hidden": [128, 128],
        "algorithm.layer_norm": True,
        "algorithm.muon": 2,
        "algorithm.normalize_observations": True,
        "algorithm.normalize_rewards": True,
        "actors.environments": 8,
        "replay.capacity": 1_000_000,
        "replay.min_size": 5_000,
        "replay.samples_per_insert": 32,
        "learner.batch_size": 256,
        "learner.learning_rate": {"start": 1e-3, "end": 1e-4},
        "learner.precision": "float32",  # for so small a network, casting to bfloat16 costs more time than it saves
        "learner.publish_every": 25,
        "evaluation.share": 0.05,
        "stop.steps": 300_000,
    }

    def __init__(self, settings: SACSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if task.choices:
            raise InputError(f"SAC takes only Box actions, and {task.name!r} has discrete ones. Use `ppo` or `dqn`")
        if max(settings.extra_entropy.start, settings.extra_entropy.end) >= 1:
            raise InputError("algorithm.extra_entropy must stay below 1, or the temperature would grow without bound")
        self.hindsight = hindsight_goals(settings.hindsight, task)

    def choices(self, trials: Trials) -> list[Choice]:
        choices = hindsight_choices(self.hindsight) + exploration_choices(self, self.settings.held_noise, trials)
        if self.run.learner.init_from and (length := trials.logged_episode_length()):
            horizon = min(max(length / 2, HORIZONS[0]), HORIZONS[1])
            values = FINE_TUNING | {"algorithm.gamma": round(1 - 1 / horizon, 4)}
            choices.append(Choice(values, "A trained policy goes on from a data set"))
        return choices

    @property
    def cut(self) -> Cut:
        return self.settings.cut(self.task)

    def networks(self) -> nn.ModuleDict:
        return nn.ModuleDict({"actor": SACActor(self.task, self.settings)})

    def tables(self) -> dict[str, TableSpec]:
        return {TABLE: self.table(self.task.row_fields())}

    def tensor_policy(self, networks: nn.ModuleDict, exploring: bool) -> SACPolicy:
        actor, critic = cast(SACActor, networks["actor"]), dict(networks.items()).get("critic")
        return SACPolicy(actor, critic, held_noise_steps(self.settings.held_noise))

    def agent_policy(self, networks: nn.ModuleDict, explore: Explore | None, state: Mapping[str, Tensor]) -> Policy:
        prefix = "sac/critic/"
        if saved := {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}:
            networks = nn.ModuleDict({"actor": networks["actor"], "critic": self.critic_type(self.task, self.settings)})
            networks["critic"].eval().load_state_dict(saved)
        return self.policy(networks, explore)

    def jobs(self, networks: nn.ModuleDict) -> dict[str, SACJob]:
        read = self.settings.read(self.task, self.run.learner.batch_size)
        actor = cast(SACActor, networks["actor"])
        return {"sac": self.job_type(actor, self.critic_type(self.task, self.settings), self.task, self.settings, read)}
