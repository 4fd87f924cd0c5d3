"""IMPALA (Espeholt et al., 2018): an advantage actor-critic that corrects for its actors' lag with V-trace."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, cast

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.clock import Clock
from protocol.interfaces.inputs import Input, network_input
from protocol.interfaces.job import Columns, Context, Loss, Outcome, Read, Update
from protocol.interfaces.task import Cut, Task
from protocol.interfaces.tensor_policy import TensorPolicy
from protocol.settings import Schedule, Settings
from protocol.tables import Batch, Field, TableSpec, Window
from protocol.transport.packing import Array
from repertory.estimators.vtrace import vtrace
from repertory.networks.actor_critic import ActorCritic, ActorCriticPolicy, episode_starts
from repertory.networks.bodies import NormalizedBodySettings, full_precision
from repertory.networks.distributions import ActionDistribution
from repertory.networks.heads import distribution_of, policy_layers

QUEUE = "unrolls"
REPLAYED = "replayed"
EPISODES = "episodes"
QUEUE_BATCHES = 2  # actors pause while the queue holds this many, since more would only add to their lag
# Actor and learner use different batch sizes, and so round a probability differently. That must not count as clipping.
RATIO_TOLERANCE = 1e-4


class ImpalaSettings(NormalizedBodySettings, frozen=True):
    gamma: Annotated[float, Meta(ge=0, le=1, description="Discount factor.")] = 0.99
    unroll_length: Annotated[int, Meta(ge=1, le=4096, description="Steps in an unroll (the paper's T).")] = 16
    rho_max: Annotated[
        float,
        Meta(gt=0, description="V-trace's clip on the importance ratio of each TD error and advantage (rho-bar)."),
    ] = 1.0
    c_max: Annotated[
        float,
        Meta(gt=0, description="V-trace's clip on the trace coefficients, which pass later TD errors back (c-bar)."),
    ] = 1.0
    trace_decay: Annotated[
        float, Meta(ge=0, le=1, description="Lambda of V-trace. Below 1 it shortens the trace, as in TD(lambda).")
    ] = 0.9
    value_weight: Annotated[
        float, Meta(ge=0, le=1000, description="Weight of the value loss. The policy loss has weight 1.")
    ] = 0.5
    entropy_bonus: Annotated[Schedule, Meta(description="Weight of the bonus for the policy's entropy.")] = Schedule(
        start=0.001, end=0.001
    )
    drift_penalty: Annotated[
        float,
        Meta(
            ge=0,
            le=1000,
            description="Weight of the KL divergence from the actor's policy to the learner's. The paper has 0.",
        ),
    ] = 0.02
    reward_scale: Annotated[float, Meta(gt=0, le=1e9, description="Factor on rewards, for learning only.")] = 1.0
    reward_clip: Annotated[
        float, Meta(ge=0, description="Clip scaled rewards to this magnitude, for learning only. 0: no clipping.")
    ] = 0.0
    lstm: Annotated[int, Meta(ge=0, le=16_384, description="Units of the LSTM core. 0: no LSTM.")] = 0
    replay_share: Annotated[
        float,
        Meta(
            ge=0,
            lt=1,
            description="Fraction of each batch that is sampled from older unrolls, and not taken from the queue.",
        ),
    ] = 0.0
    whole_episodes: Annotated[
        bool,
        Meta(
            description="Learn in shuffled passes over whole episodes, not from unrolls. `learner.batch_size` then "
            "counts rows."
        ),
    ] = False
    longest_episode: Annotated[
        int,
        Meta(
            ge=1,
            le=10**6,
            description="With `whole_episodes`, the most steps that an episode may have. A longer one is an error.",
        ),
    ] = 1000


class ImpalaNetwork(ActorCritic):
    """A policy and a value on one body."""

    def __init__(self, task: Task, settings: ImpalaSettings) -> None:
        super().__init__(task, settings, settings.lstm)
        self.rewards = settings.reward_normalizer(settings.gamma)
        self._reward_scale = settings.reward_scale
        self._choices = task.choices
        self.value = nn.Linear(self.common, 1)
        # Tasks share layers by name. Two names keep a discrete task and a continuous one from sharing a policy head.
        self.logits, self.gaussian = policy_layers(task, self.features, self.body)

    def distribution(self, features: Tensor, legal: Tensor | None) -> ActionDistribution:
        return distribution_of(features, legal, self._choices, self.logits, self.gaussian)

    def values(self, features: Tensor) -> Tensor:
        return full_precision(self.value, features[..., : self.common]).squeeze(-1)

    def expected_return(self, observation: Input, features: Tensor) -> Tensor:
        return self.values(features) * self.rewards.scale / self._reward_scale


class Impala(Algorithm[ImpalaSettings]):
    """Actors send unrolls to a queue that the learner reads once, or whole episodes to a table that it sweeps."""

    settings_type = ImpalaSettings
    takes_indices = True
    fits_any_rows = True
    mixed_precision = True
    continuous = True
    takes_heads = True
    samples = True
    in_reward_units = ("reward_scale", "reward_clip")
    defaults: ClassVar[Mapping[str, Any]] = {
        "algorithm.hidden": [64, 64],
        "algorithm.layer_norm": True,
        "algorithm.normalize_observations": True,
        "algorithm.normalize_rewards": True,
        "actors.environments": 64,
        "replay.capacity": 4_000,
        "learner.batch_size": 16,
        "learner.learning_rate": {"start": 2e-3, "end": 0},
        "learner.precision": "float32",  # for so small a network, casting to bfloat16 costs more time than it saves
        "learner.publish_every": 2,
        "evaluation.share": 0.05,
        "stop.steps": 2_000_000,
    }

    def __init__(self, settings: ImpalaSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if settings.lstm and task.game:
            raise InputError(f"algorithm.lstm must be 0 for {task.name}, whose observation is the whole position")
        if settings.whole_episodes and settings.replay_share:
            raise InputError("algorithm.replay_share is for unrolls. Whole episodes follow replay.samples_per_insert")
        self.stateless = not settings.lstm
        self._replayed_per_batch = int(settings.replay_share * run.learner.batch_size)
        self._fresh_per_batch = run.learner.batch_size - self._replayed_per_batch

    @property
    def cut(self) -> Cut:
        if self.settings.whole_episodes:
            return Cut(self.settings.longest_episode, whole=True)
        return Cut(self.settings.unroll_length, self.task.history - 1, after=1, unroll=True)

    def networks(self) -> nn.ModuleDict:
        return nn.ModuleDict({"network": ImpalaNetwork(self.task, self.settings)})

    def tables(self) -> dict[str, TableSpec]:
        settings = self.settings
        fields = self.task.row_fields() | {"log_probability": Field("float32")}
        if settings.whole_episodes:
            return {EPISODES: self.table(fields, order="sweep")}
        if settings.lstm:
            fields["state"] = Field("float32", (2 * settings.lstm,), per_chunk=True)
        # No rate limiter on this table: it would block the learner, and the full queue would then block the actors
        # whose inserts it waits for.
        replayed = self.table(fields, samples_per_insert=0, min_size=1, cut=self.cut)
        capacity = max(QUEUE_BATCHES * self._fresh_per_batch, self.run.actors.environments)
        queue = TableSpec(capacity, order="queue", fields=replayed.fields, cut=self.cut)
        if self._replayed_per_batch:
            return {QUEUE: queue, REPLAYED: replayed}
        return {QUEUE: queue}

    def tensor_policy(self, networks: nn.ModuleDict, exploring: bool) -> TensorPolicy:
        return ActorCriticPolicy(cast(ImpalaNetwork, networks["network"]))

    def jobs(self, networks: nn.ModuleDict) -> dict[str, "PolicyGradient"]:
        settings = self.settings
        table = EPISODES if settings.whole_episodes else QUEUE
        fields = self.tables()[table].fields
        offsets = None if settings.whole_episodes else tuple(range(settings.unroll_length + 1))
        windows = {name: Window(offsets, mask=False) for name, field in fields.items() if not field.per_chunk}
        windows |= self.task.observation_windows(offsets)
        read = Read(table, self._fresh_per_batch, None, windows, sequences=settings.whole_episodes)
        reads = [read]
        if self._replayed_per_batch:
            reads.append(replace(read, table=REPLAYED, count=self._replayed_per_batch))
        return {"network": PolicyGradient(cast(ImpalaNetwork, networks["network"]), self.task, settings, reads)}


def pack_episodes(lengths: Array) -> Array:
    """Pack episodes that lie end to end into sequences of equal length, which the LSTM can run in parallel.

    Returns row indices, [sequences, longest episode]. No episode is split. Any two neighbouring sequences together
    hold more rows than the longest episode, which bounds the padding. A sequence is padded with its final row, which
    is an episode's `last` row and so adds nothing to the loss.
    """
    longest = lengths.max()
    episode_ends = np.cumsum(lengths)
    bounds = [0]
    while bounds[-1] < episode_ends[-1]:
        last_that_fits = np.searchsorted(episode_ends, bounds[-1] + longest, "right") - 1
        bounds.append(episode_ends[last_that_fits])
    starts = np.array(bounds[:-1])[:, None]
    stops = np.array(bounds[1:])[:, None]
    return np.asarray(np.minimum(starts + np.arange(longest), stops - 1))


class PolicyGradient:
    """The learner's job: one actor-critic step, with V-trace's advantages and value targets."""

    def __init__(self, network: ImpalaNetwork, task: Task, settings: ImpalaSettings, reads: Sequence[Read]) -> None:
        self._task = task
        self._network = network
        self._settings = settings
        self._update = Update(self.loss, settings.optimizers(network, network.body))
        self.reads = {read.table: read for read in reads}
        self.state: dict[str, nn.Module | Optimizer] = {**self._update.optimizers}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        settings = self._settings
        main_batch = next(iter(batches.values()))
        data = {name: torch.cat([batch.data[name] for batch in batches.values()]) for name in main_batch.data}
        policy_lag = context.weights_version - data.pop("weights_version").float().mean()
        context.compute(self._count, data)
        if main_batch.lengths is None:
            steps = len(data["last"]) * settings.unroll_length
        else:  # whole episodes
            rows = torch.from_numpy(pack_episodes(main_batch.lengths)).to(data["last"].device)
            data = {name: column[rows] for name, column in data.items()}
            steps = main_batch.rows
        # `steps` includes `last` rows, so that the means of several learners' parts combine into the whole batch's.
        data["steps"] = data["reward"].new_full((), steps)
        return Outcome({**context.apply(self._update, data).metrics, "policy_lag": policy_lag})

    def _count(self, data: Columns, context: Context) -> Columns:
        """Add the batch to the normalisers."""
        if self._settings.normalize_observations:
            self._network.normalizer.update(network_input(self._task, data), context, counted=~data["last"])
        self._network.rewards.update(data["reward"], data["discount"], data["last"], context)
        return {}

    def loss(self, data: Columns, clock: Clock) -> Loss:
        means = {name: term.sum() / data["steps"] for name, term in self.terms(data).items()}
        entropy_bonus = clock.at(self._settings.entropy_bonus) * means["entropy"]
        return Loss(means["policy_loss"] + self._settings.value_weight * means["value_loss"] - entropy_bonus, means)

    def terms(self, data: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return each step's losses and metrics, [batch, time], from rows of [batch, time + 1]. A `last` row gets 0."""
        network, settings = self._network, self._settings
        last = data["last"]
        played = ~last[:, :-1]
        state = data["state"] if "state" in data else data["reward"].new_zeros(len(last), 2 * network.lstm_units)
        features, _ = network(network.normalizer(network_input(self._task, data)), episode_starts(last), state)
        value = network.values(features)
        policy = network.distribution(features, data.get("legal"))
        log_probability = policy.log_probability(data["action"])[:, :-1]
        with torch.no_grad():
            ratio = (log_probability - data["log_probability"][:, :-1]).exp().where(played, 0)
            discount = settings.gamma * data["discount"][:, :-1]
            reward = settings.reward_scale * network.rewards(data["reward"][:, :-1])
            if settings.reward_clip:
                reward = reward.clamp(-settings.reward_clip, settings.reward_clip)
            value_target, pg_advantage = vtrace(
                value, reward, discount, ratio, settings.rho_max, settings.c_max, settings.trace_decay
            )
            # Added to the advantage, this gives the gradient of KL(actor, learner). Without it, a narrow Gaussian that
            # has moved away from its samples never returns.
            pg_advantage += settings.drift_penalty * (played * (1 - ratio)).clamp(min=-1)
        return {
            "policy_loss": -pg_advantage * log_probability,
            "value_loss": (value[:, :-1] - value_target).square() / 2,
            "entropy": policy.entropy()[:, :-1] * played,
            "clipped_ratios": ratio > settings.rho_max + RATIO_TOLERANCE,
        }
