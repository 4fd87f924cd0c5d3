"""PPO (Schulman et al., 2017), with GAE (Schulman et al., 2016) and PopArt (van Hasselt et al., 2016).

Actors send unrolls to a queue. One update takes a batch of them, and makes several epochs of minibatch steps on it.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from repertory.extend import (
    ActionDistribution,
    ActionHead,
    ActorCritic,
    ActorCriticPolicy,
    Algorithm,
    Batch,
    Choice,
    Clock,
    Columns,
    Context,
    Cut,
    Field,
    HeldNoise,
    Horizon,
    Input,
    InputError,
    Loss,
    Moments,
    NormalizedBodySettings,
    Novelty,
    Outcome,
    PopArt,
    Read,
    Schedule,
    Settings,
    TableSpec,
    Task,
    TensorPolicy,
    Trials,
    Update,
    episode_starts,
    exploration_choices,
    full_precision,
    held_noise_steps,
    network_input,
    tensors_of,
)

QUEUE = "unrolls"
MAX_LOG_RATIO = 5.0  # bounds the loss of an action that the policy has come to favour far more than its actor did
LSTM_UNITS = 64  # where `lstm = "auto"` finds that a core is needed
NOVELTY_DECAY = 0.9  # of a new observation's credit, for each step back
NOTICEABLE_BONUS = 0.05  # from which the log mentions novelty
POINTER_GAMMA = 0.997
PUT_OFF = "The action picks a row, and under a short horizon it would pay to leave costly ones waiting"
LENGTHENED = "Episodes pay early and little after, so algorithm.gamma has risen to make the horizon ten episodes"
SURVIVING = "Episodes last three times as long as at first, so algorithm.gamma rises with them, up to 0.995"
EXPLORING = "No reward has come yet. Until some do, steps to observations that are new in their episode are favoured"
Weight = Annotated[float, Meta(ge=0, le=1000)]


class PPOSettings(NormalizedBodySettings, frozen=True):
    gamma: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | Literal["auto"],
        Meta(description="Discount factor. `auto` starts at 0.99, and rises where episodes call for it."),
    ] = "auto"
    gae_lambda: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | Literal["auto"],
        Meta(description="Lambda of generalised advantage estimation. `auto` rises with `gamma`, from 0.9 to 0.99."),
    ] = "auto"
    unroll_length: Annotated[
        int, Meta(ge=1, le=4096, description="Steps in an unroll. `learner.batch_size` counts unrolls.")
    ] = 64
    epochs: Annotated[
        int, Meta(ge=1, le=1000, description="Passes over each batch. Advantages are recomputed before each pass.")
    ] = 4
    minibatches: Annotated[int, Meta(ge=1, le=65_536, description="Gradient steps in each pass.")] = 8
    clip: Annotated[
        float, Meta(gt=0, le=100, description="The probability ratio is clipped to 1 / (1 + clip) and 1 + clip.")
    ] = 0.3
    kl_penalty: Annotated[
        Weight, Meta(description="Weight of the KL divergence from the actor's policy to the learner's.")
    ] = 0.0
    value_weight: Annotated[Weight, Meta(description="Weight of the value loss. The policy loss has weight 1.")] = 1.0
    entropy_bonus: Annotated[Schedule, Meta(description="Weight of the bonus for the entropy of discrete actions.")] = (
        Schedule(start=0.01, end=0.01)
    )
    continuous_entropy_bonus: Annotated[
        Weight,
        Meta(description="Weight of the bonus for the entropy of continuous actions. It ends at `initial_std`."),
    ] = 0.01  # a policy that is trained with noise keeps a margin from falling
    # With 0.45 BipedalWalker learns to stand still, and with 1 HalfCheetah may learn to slide on its back.
    initial_std: Annotated[
        float,
        Meta(gt=0, le=100, description="Initial standard deviation of continuous actions, whose bounds are -1 and 1."),
    ] = 0.7
    held_noise: HeldNoise = "auto"
    novelty: Annotated[
        Literal["auto"] | bool,
        Meta(
            description="Favour steps to observations that are new in their episode, in the first 80% of the budget. "
            "`auto` does so if the first updates see no reward, until rewards come."
        ),
    ] = "auto"
    lstm: Annotated[
        Annotated[int, Meta(ge=0, le=16_384)] | Literal["auto"],
        Meta(
            description="Units of the LSTM core. 0: no LSTM. With `auto`, the launch tests whether the environment "
            "needs memory, and if so sets this or `env.history`."
        ),
    ] = "auto"
    max_lag: Annotated[
        int,
        Meta(
            ge=0,
            le=100,
            description="Most updates by which the weights that play an unroll may trail those that learn from it. "
            "0 is synchronous. With 1, actors play the next batch while the learner works, and one that falls behind "
            "the others delivers late.",
        ),
    ] = 1

    @property
    def lstm_units(self) -> int:
        return 0 if self.lstm == "auto" else self.lstm


def generalised_advantages(
    value: Tensor, reward: Tensor, discount: Tensor, played: Tensor, lambda_: Tensor | float
) -> Tensor:
    """GAE, [batch, time]. value: [batch, time + 1]. reward, discount, played: [batch, time].

    `discount` includes gamma. `played` is False on an episode's `last` row, whose advantage is 0: the step before it
    then bootstraps from that row's value, and nothing crosses into the next episode.
    """
    advantages = (reward + discount * value[:, 1:] - value[:, :-1]) * played
    decays = lambda_ * discount * played
    # Each pass doubles the number of TD errors that an advantage sums. `decays` is the weight of the next one.
    span = 1
    while span < advantages.shape[1]:
        advantages = advantages + decays * functional.pad(advantages[:, span:], (0, span))
        decays = decays * functional.pad(decays[:, span:], (0, span))
        span *= 2
    return advantages


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """Each step's PPO objective, to be maximised. The clip is symmetric in the ratio's logarithm."""
    return torch.minimum(ratio * advantage, ratio.clamp(1 / (1 + clip), 1 + clip) * advantage)


def mean_and_variance(values: Tensor, played: Tensor, context: Context) -> tuple[Tensor, Tensor]:
    """The moments of `values` over the played steps of all learners, in float64, which holds any float32's square."""
    _, mean, variance = Moments.of(values.flatten().double(), played.flatten().double(), context)
    return mean, variance


def standardised(values: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """0 where the standard deviation is 0. An epsilon in its place would tie the result to the rewards' units."""
    return torch.where(std > 0, (values - mean) / std, 0).float()


class PPONetwork(ActorCritic):
    """A policy and a value function. They share a body only where one is costly: with images, or with an LSTM.

    A privileged critic always has its own, and beside it gets the policy's memory.
    """

    def __init__(self, task: Task, settings: PPOSettings) -> None:
        # One of several agents must keep what it saw before the others can learn to rely on it.
        super().__init__(task, settings, settings.lstm_units, long_memory=bool(task.agents))
        gamma = Horizon.first_gamma if settings.gamma == "auto" else settings.gamma
        self.reward_normalizer = settings.reward_normalizer(gamma)
        self.horizon = Horizon()
        self.novelty = Novelty()
        has_images = any(part.kind == "image" for part in task.all_parts.values())
        self.shares_features = bool(settings.lstm_units) or (has_images and not task.has_privileged)
        self.critic_body = (
            None if self.shares_features and not task.has_privileged else settings.body_for(task.for_critic)
        )
        self.head = ActionHead(task, self.features, settings.initial_std, self.body)
        shared = self.common if self.shares_features else 0
        self.value = PopArt(shared + (self.critic_body.common if self.critic_body else 0))
        for layer in self.hidden_layers():
            nn.init.orthogonal_(layer.weight, 2**0.5)
            nn.init.zeros_(layer.bias)

    def hidden_layers(self) -> list[nn.Linear]:
        return [layer for layer in (*self.body, *(self.critic_body or ())) if isinstance(layer, nn.Linear)]

    def distribution(self, features: Tensor, legal: Tensor | None) -> ActionDistribution:
        return cast(ActionDistribution, self.head(features, legal))

    def standardised_values(self, observation: Input, features: Tensor | None) -> Tensor:
        """[batch, time]. If it `shares_features`, it needs those that `forward` gives for `observation`."""
        inputs = [features[..., : self.common]] if self.shares_features and features is not None else []
        if self.critic_body is not None:
            own = self.critic_body(observation.flatten(0, 1))[:, : self.critic_body.common]
            inputs.append(own.unflatten(0, tensors_of(observation)["observation"].shape[:2]))
        return full_precision(self.value, torch.cat(inputs, -1)).squeeze(-1)

    def values(self, observation: Input, features: Tensor | None) -> Tensor:
        """As `standardised_values`, in the units of the normalised rewards."""
        return self.value.mean.float() + self.value.std * self.standardised_values(observation, features)

    def expected_return(self, observation: Input, features: Tensor) -> Tensor:
        return self.values(observation[:, None], features[:, None])[:, 0] * self.reward_normalizer.scale


class PPO(Algorithm[PPOSettings]):
    settings_type = PPOSettings
    takes_indices = True
    takes_privileged = True
    fits_any_rows = True
    continuous = True
    standardizes_returns = True
    takes_heads = True
    samples = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "algorithm.hidden": [64, 64],
        "algorithm.activation": "tanh",
        "algorithm.normalize_observations": True,
        "algorithm.adam_epsilon": 1e-5,
        "actors.count": 2,
        "replay.min_size": 1,
        "learner.batch_size": 32,
        "learner.learning_rate": {"start": 1.5e-3, "end": 0},
        "learner.max_grad_norm": 1,
        "evaluation.share": 0.05,
        "stop.steps": 1_000_000,
    }

    def __init__(self, settings: PPOSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if settings.lstm_units and task.game:
            raise InputError(f"algorithm.lstm must be 0 for {task.name}, whose observation is the whole position")
        self.max_lag = settings.max_lag
        self.stateless = not settings.lstm_units

    def choices(self, trials: Trials) -> list[Choice]:
        """A stack of observations where one is enough, as that learns sooner and runs faster than an LSTM."""
        choices = exploration_choices(self, self.settings.held_noise, trials)
        if self.task.pointer and self.settings.gamma == self.settings.gae_lambda == "auto":
            choices.append(Choice({"algorithm.gamma": POINTER_GAMMA, "algorithm.gae_lambda": 0.9}, PUT_OFF))
        if self.settings.lstm != "auto" or self.settings.body or not (needed := trials.memory()):
            return choices
        core = {"env.history": needed.frames} if needed.frames else {"algorithm.lstm": LSTM_UNITS}
        feedback = {"env.wrappers": ("LastActionAndReward",)} if needed.feedback else {}
        return [*choices, Choice({**core, **feedback}, needed.evidence)]

    @property
    def cut(self) -> Cut:
        return Cut(self.settings.unroll_length, self.task.history - 1, after=1, unroll=True)

    def networks(self) -> nn.ModuleDict:
        return nn.ModuleDict({"network": PPONetwork(self.task, self.settings)})

    def tables(self) -> dict[str, TableSpec]:
        fields = self.task.row_fields() | {"log_probability": Field("float32")}
        if self.settings.lstm_units:
            fields["state"] = Field("float32", (2 * self.settings.lstm_units,), per_chunk=True)
        return {QUEUE: self.unroll_queue(fields)}

    def tensor_policy(self, networks: nn.ModuleDict, exploring: bool) -> TensorPolicy:
        return ActorCriticPolicy(cast(PPONetwork, networks["network"]), held_noise_steps(self.settings.held_noise))

    def gamma_of(self, networks: nn.ModuleDict) -> float:
        adapted = cast(PPONetwork, networks["network"]).horizon.gamma
        return float(adapted if self.settings.gamma == "auto" else self.settings.gamma)

    def jobs(self, networks: nn.ModuleDict) -> dict[str, "PPOJob"]:
        network = cast(PPONetwork, networks["network"])
        return {"network": PPOJob(network, self.task, self.settings, self.unroll_read(QUEUE))}


class PPOJob:
    """The learner's job: epochs of minibatch steps on one batch of unrolls."""

    def __init__(self, network: PPONetwork, task: Task, settings: PPOSettings, read: Read) -> None:
        self._network = network
        self._task = task
        self._settings = settings
        self._update = Update(self.loss, settings.optimizers(network, network.hidden_layers()))
        self.reads = {QUEUE: read}
        self.state: dict[str, nn.Module | Optimizer] = {**self._update.optimizers}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        settings, data = self._settings, batches[QUEUE].data
        data = {**data, **context.compute(self._normalised, data)}
        # An unroll's final row is there only for its value.
        names = (*self._task.frames, "first", "played", "action", "log_probability", "legal")
        sequences = {name: self._as_sequences(data[name][:, :-1]) for name in names if name in data}
        if settings.lstm_units:
            sequences["state"] = data["state"]
        for epoch in range(settings.epochs):
            sequences |= context.compute(self._targets if epoch else self._first_targets, data)
            order = torch.randperm(len(sequences["played"]), device=data["last"].device)
            parts = min(settings.minibatches * batches[QUEUE].growth, len(order))
            shuffled = {name: column.index_select(0, order) for name, column in sequences.items()}
            terms = dict(context.apply_in_parts(self._update, shuffled, parts).columns)
        played = terms.pop("played")  # the log shows the last minibatch, on which the policy has moved furthest
        metrics = {name: (term * played).sum() / played.sum().clamp(min=1) for name, term in terms.items()}
        variance = metrics.pop("target_square") - metrics.pop("target").square()
        metrics["explained_variance"] = torch.where(variance > 0, 1 - 2 * metrics["value_loss"] / variance, 0)
        horizon, remarks = self._network.horizon, {}
        if settings.gamma == "auto":
            remarks = {LENGTHENED: horizon.lengthened, SURVIVING: horizon.follows_episodes}
        if settings.novelty == "auto":
            remarks[EXPLORING] = data["explores"]
        return Outcome(metrics, remarks=remarks)

    def _normalised(self, data: Columns, context: Context) -> Columns:
        """Add the batch to the normalisers, and give its columns as the networks take them, [batch, time + 1, ...]."""
        network, last = self._network, data["last"]
        observation = network_input(self._task, data)
        network.normalizer.update(observation, context, counted=~last)
        network.reward_normalizer.update(data["reward"], data["discount"], last, context)
        first = data["first"] if "first" in data else episode_starts(last)  # a seat's termination has no `last` row
        columns = {"reward": network.reward_normalizer(data["reward"]), "first": first}
        columns |= {**tensors_of(network.normalizer(observation)), "played": (~last).float()}
        return columns | self._novelty({**data, **columns}, context) if self._settings.novelty else columns

    def _novelty(self, data: Columns, context: Context) -> dict[str, Tensor]:
        """What each step's advantage gains, [batch, time], by the new observations that follow it.

        It is no reward, so it enters no value, and needs no scale. It is 0 where all observations are new.
        """
        novelty, played, discount = self._network.novelty, data["played"], data["discount"][:, :-1]
        bonus = novelty.bonus((data[name][:, :, -1] for name in self._task.frames), data, context)
        if self._settings.novelty == "auto":
            novelty.update(data, context)
            bonus = bonus * novelty.rarity
        credit = generalised_advantages(torch.zeros_like(played), bonus, discount, played[:, :-1], NOVELTY_DECAY)
        return {"novelty": credit, "explores": bonus.abs().mean() > NOTICEABLE_BONUS}

    def _first_targets(self, data: Columns, context: Context) -> Columns:
        return self._targets(data, context, first_epoch=True)

    def _targets(self, data: Columns, context: Context, first_epoch: bool = False) -> Columns:
        """Each step's standardised `advantage` and value `target`. The first epoch moves their statistics."""
        network, settings = self._network, self._settings
        observation = network_input(self._task, data)
        features = network(observation, data["first"], data.get("state"))[0] if network.shares_features else None
        value = self.trusted_values(network.values(observation, features), data)
        reward, discount, played = (data[name][:, :-1] for name in ("reward", "discount", "played"))
        if first_epoch and settings.gamma == "auto":
            level_error = network.horizon.level_error(value, data, context)
            network.value.mean += level_error
            value = value + level_error
        gamma = network.horizon.gamma if settings.gamma == "auto" else settings.gamma
        lambda_ = network.horizon.gae_lambda if settings.gae_lambda == "auto" else settings.gae_lambda
        advantage = generalised_advantages(value, reward, gamma * discount, played, lambda_)
        returns = value[:, :-1] + advantage
        mean, variance = mean_and_variance(advantage, played, context)
        if first_epoch:
            network.value.update(*mean_and_variance(returns, played, context))
            network.value.track_advantages(variance)
            if settings.gamma == "auto":
                network.horizon.update(value, network.value.std, data, context)
        advantage = standardised(advantage, mean, network.value.advantage_variance.sqrt())
        return {
            "advantage": self._as_sequences(advantage + data["novelty"] if settings.novelty else advantage),
            "target": self._as_sequences(standardised(returns, network.value.mean, network.value.std)),
        }

    def _as_sequences(self, column: Tensor) -> Tensor:
        """What minibatches are drawn from: whole unrolls for an LSTM, and otherwise sequences of one step."""
        return column if self._settings.lstm_units else column.flatten(0, 1)[:, None]

    def trusted_values(self, value: Tensor, data: Mapping[str, Tensor]) -> Tensor:
        """The values, [batch, time + 1], from which advantages are computed, for a subclass to correct."""
        return value

    def penalty(self, distribution: ActionDistribution, steps: Columns, clock: Clock) -> Tensor | None:
        """A further term of each step's loss, [sequences, time], for a subclass to add."""
        return None

    def loss(self, steps: Columns, clock: Clock) -> Loss:
        """A minibatch's loss, with each step's terms, [sequences, time], for the log."""
        network, settings = self._network, self._settings
        observation = network_input(self._task, steps)
        features, _ = network(observation, steps["first"], steps.get("state"))
        distribution = network.head(features, steps.get("legal"))
        log_ratio = (distribution.log_probability(steps["action"]) - steps["log_probability"]) * steps["played"]
        log_ratio = log_ratio.clamp(max=MAX_LOG_RATIO)
        ratio = log_ratio.exp()
        value = network.standardised_values(observation, features)
        terms = {
            "policy_loss": -clipped_surrogate(ratio, steps["advantage"], settings.clip),
            "value_loss": (value - steps["target"]).square() / 2,
            "entropy": distribution.entropy(),
            "kl": ratio - 1 - log_ratio,
            "clip_fraction": (log_ratio.abs() > math.log(1 + settings.clip)).float(),
            "target": steps["target"].clone(),
            "target_square": steps["target"].square(),
        }
        losses = terms["policy_loss"] + settings.value_weight * terms["value_loss"]
        if settings.kl_penalty:
            losses = losses + settings.kl_penalty * terms["kl"]
        if (penalty := self.penalty(distribution, steps, clock)) is not None:
            terms["penalty"] = penalty
            losses = losses + penalty
        log_std = network.head.log_std
        if self._task.choices:
            # Up to a constant, the entropy of the continuous actions is the sum of their log standard deviations.
            continuous_entropy = 0.0 if log_std is None else log_std.sum()
            losses = losses - clock.at(settings.entropy_bonus) * (terms["entropy"] - continuous_entropy)
        if settings.continuous_entropy_bonus and log_std is not None:
            # Actions are clipped, so more noise soon costs nothing, and an unlimited bonus would raise it for ever.
            rewarded = log_std.clamp(max=math.log(settings.initial_std))
            losses = losses - settings.continuous_entropy_bonus * rewarded.sum()
        return Loss((losses * steps["played"]).mean(), columns=terms | {"played": steps["played"]})
