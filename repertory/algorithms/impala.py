"""IMPALA (Espeholt et al., 2018): an advantage actor-critic that corrects for its actors' lag with V-trace."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, cast

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.algorithm import Algorithm, Context, Decision, Explore, Outcome, Read
from protocol.errors import InputError
from protocol.graphs import Graph, Port, seen_ports
from protocol.settings import Schedule, Settings
from protocol.tables import Batch, Chunks, Field, TableSpec, Window
from protocol.task import Cut, Situation, Task
from protocol.transport.packing import Array
from repertory.estimators.vtrace import vtrace
from repertory.networks.actor_critic import ActorCritic
from repertory.networks.bodies import BodySettings

QUEUE, REPLAYED, EPISODES = "unrolls", "replayed", "episodes"
# Two batch sizes round one probability differently, which is no lag.
ROUNDING = 1e-4


class ImpalaSettings(BodySettings, frozen=True):
    gamma: Annotated[float, Meta(ge=0, le=1, description="The discount.")] = 0.99
    unroll_length: Annotated[int, Meta(ge=1, le=4096, description="T: the steps in an unroll.")] = 20
    rho_max: Annotated[float, Meta(gt=0, description="V-trace's limit on a step's own ratio.")] = 1.0
    c_max: Annotated[float, Meta(gt=0, description="Its limit on the ratios that carry later errors back.")] = 1.0
    trace_decay: Annotated[float, Meta(ge=0, le=1, description="Lambda, which shortens the trace further.")] = 1.0
    value_weight: Annotated[float, Meta(ge=0, le=1000, description="Of the value loss, beside the policy's.")] = 0.5
    entropy_bonus: Annotated[Schedule, Meta(description="For the policy's entropy.")] = Schedule(start=0.01, end=0.01)
    drift_penalty: Annotated[
        float, Meta(ge=0, le=1000, description="Draws the policy back towards the one that acted. The paper has 0.")
    ] = 0.02
    reward_scale: Annotated[float, Meta(gt=0, le=1e9, description="Multiplies rewards, for learning only.")] = 1.0
    reward_clip: Annotated[float, Meta(ge=0, description="Then clip them to this size. 0 is off.")] = 0.0
    lstm: Annotated[int, Meta(ge=0, le=16_384, description="Units of a recurrent core. 0: none.")] = 0
    queue_batches: Annotated[int, Meta(ge=1, le=1000, description="Actors pause once the queue holds so many.")] = 2
    replay_share: Annotated[
        float, Meta(ge=0, lt=1, description="Of each batch, drawn from older unrolls and not from the queue.")
    ] = 0.0
    whole_episodes: Annotated[
        bool, Meta(description="Learn in passes over whole episodes, not from unrolls. A batch then counts rows.")
    ] = False
    longest_episode: Annotated[int, Meta(ge=1, le=10**6, description="With those: a longer one is an error.")] = 1000


class Impala(Algorithm[ImpalaSettings]):
    settings_type = ImpalaSettings
    continuous = True

    def __init__(self, settings: ImpalaSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if settings.lstm and task.game:
            raise InputError(f"algorithm.lstm must be 0 for {task.name}, whose observation is the whole position")
        if settings.whole_episodes and settings.replay_share:
            raise InputError("algorithm.replay_share is for unrolls. Whole episodes follow replay.samples_per_insert")
        self.stateless = not settings.lstm
        self._replayed = int(settings.replay_share * run.learner.batch_size)
        self._fresh = run.learner.batch_size - self._replayed

    @property
    def cut(self) -> Cut:
        if self.settings.whole_episodes:
            return Cut(self.settings.longest_episode, whole=True)
        return Cut(self.settings.unroll_length, self.task.history - 1, after=1, unroll=True)

    def networks(self) -> nn.ModuleDict:
        return nn.ModuleDict({"network": ActorCritic(self.task, self.settings.body_for(self.task), self.settings.lstm)})

    def tables(self) -> dict[str, TableSpec]:
        settings, fields = self.settings, self.task.row_fields() | {"log_probability": Field("float32")}
        if settings.whole_episodes:
            return {EPISODES: self.table(fields, order="sweep")}
        if settings.lstm:
            fields["state"] = Field("float32", (2 * settings.lstm,), per_chunk=True)
        # A gate on it would stop the learner, so the queue, and so the actors that could open it.
        replayed = self.table(fields, samples_per_insert=0, min_size=1)
        capacity = max(settings.queue_batches * self._fresh, self.run.actors.environments)
        queue = TableSpec(capacity, order="queue", fields=replayed.fields)
        return {QUEUE: queue, REPLAYED: replayed} if self._replayed else {QUEUE: queue}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> "ImpalaPolicy":
        return ImpalaPolicy(
            cast(ActorCritic, networks["network"]), explore is not None, not self.settings.whole_episodes
        )

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        if "state" in chunks.rows:
            chunks.per_chunk["state"] = chunks.rows.pop("state")[chunks.item]
        return dict.fromkeys(self._table_names(), chunks)

    def _table_names(self) -> list[str]:
        return [EPISODES] if self.settings.whole_episodes else [QUEUE, *([REPLAYED] if self._replayed else [])]

    def jobs(self, networks: nn.ModuleDict) -> dict[str, "PolicyGradient"]:
        settings, names = self.settings, self._table_names()
        fields = self.tables()[names[0]].fields
        offsets = None if settings.whole_episodes else tuple(range(settings.unroll_length + 1))
        windows = {name: Window(offsets, mask=False) for name, field in fields.items() if not field.per_chunk}
        windows["observation"] = Window(offsets, self.task.history, mask=False)
        read = Read(names[0], self._fresh, None, windows, sequences=settings.whole_episodes)
        reads = [read, *(replace(read, table=name, count=self._replayed) for name in names[1:])]
        return {"network": PolicyGradient(cast(ActorCritic, networks["network"]), settings, reads)}

    def graphs(self, networks: nn.ModuleDict) -> dict[str, Graph]:
        network, inputs = cast(ActorCritic, networks["network"]), seen_ports(self.task)
        outputs = {"action": "", "value": "The expected return, times `reward_scale`."}
        if network.memory:
            inputs["state"] = Port("float32", (2 * network.memory,), "Zeros at an episode's start, then `next_state`.")
            outputs["next_state"] = "The LSTM's, for the next step."

        def act(observation: Tensor, legal: Tensor | None = None, state: Tensor | None = None) -> Sequence[Tensor]:
            features, state = network(observation[:, None], torch.zeros(observation.shape[0], 1).bool(), state)
            return (network.policy(features[:, 0], legal).mode(), network.values(features[:, 0]), state)[: len(outputs)]

        return {"": Graph(act, inputs, outputs)}


class ImpalaPolicy:
    """Samples while it explores, and otherwise takes the likeliest action."""

    def __init__(self, network: ActorCritic, exploring: bool, records_state: bool) -> None:
        self._network, self._exploring, self._records_state = network, exploring, records_state and network.memory
        self._state = torch.zeros(0, 2 * network.memory, device=network.value.weight.device)

    def act(self, situation: Situation, progress: float) -> Decision:
        frames, first = (
            torch.from_numpy(array).to(self._state.device) for array in (situation.observation, situation.first)
        )
        legal = None if situation.legal is None else torch.from_numpy(situation.legal).to(self._state.device)
        if situation.first.all():  # an evaluation may bring another number of environments
            self._state = self._state.new_zeros(len(first), self._state.shape[1])
        columns = {"state": self._state * ~first[:, None]} if self._records_state else {}
        features, self._state = self._network(frames[:, None], first[:, None], self._state)
        policy = self._network.policy(features[:, 0], legal)
        if not self._exploring:
            return Decision(policy.mode().cpu().numpy())
        action = policy.sample()
        columns["log_probability"] = policy.log_probability(action)
        return Decision(action.cpu().numpy(), {name: column.cpu().numpy() for name, column in columns.items()})


def lanes(lengths: Array) -> Array:
    """[lanes, longest]: the rows of episodes laid end to end, folded so that the core can take them in parallel.

    Any two lanes in a row have rows enough for one, which bounds the padding. A lane is padded with its final row,
    which is an episode's `last` and so counts for nothing.
    """
    longest, stops = lengths.max(), np.cumsum(lengths)
    bounds = [0]
    while bounds[-1] < stops[-1]:
        bounds.append(stops[np.searchsorted(stops, bounds[-1] + longest, "right") - 1])
    edges = np.array(bounds)[:, None]
    return np.asarray(np.minimum(edges[:-1] + np.arange(longest), edges[1:] - 1))


class PolicyGradient:
    def __init__(self, network: ActorCritic, settings: ImpalaSettings, reads: Sequence[Read]) -> None:
        self._network, self._settings = network, settings
        self._optimizers = settings.optimizers(network, network.body)
        self.reads = {read.table: read for read in reads}
        self.state: dict[str, nn.Module | Optimizer] = {**self._optimizers}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        settings, first = self._settings, next(iter(batches.values()))
        data = {name: torch.cat([batch.data[name] for batch in batches.values()]) for name in first.data}
        lag = context.weights_version - data.pop("weights_version").float().mean()
        steps = len(data["last"]) * settings.unroll_length
        if first.lengths is not None:
            rows = torch.from_numpy(lanes(first.lengths)).to(data["last"].device)
            data, steps = {name: column[rows] for name, column in data.items()}, first.rows
        # Over a count that does not depend on the data, so that the means of parts add up to that of the whole.
        means = {name: term.sum() / steps for name, term in self.terms(data).items()}
        bonus = settings.entropy_bonus.at(context.progress) * means["entropy"]
        loss = means["policy_loss"] + settings.value_weight * means["value_loss"] - bonus
        context.optimize(loss, *self._optimizers.values())
        return Outcome({**means, "policy_lag": lag})

    def terms(self, data: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From rows as [batch, time + 1] to each step's terms, [batch, time]. They are 0 on a `last` row."""
        network, settings, last = self._network, self._settings, data["last"]
        first = torch.cat([torch.zeros_like(last[:, :1]), last[:, :-1]], 1)
        state = data["state"] if "state" in data else data["reward"].new_zeros(len(last), 2 * network.memory)
        features, _ = network(data["observation"], first, state)
        value, policy = network.values(features), network.policy(features, data.get("legal"))
        played, log_probability = ~last[:, :-1], policy.log_probability(data["action"])[:, :-1]
        with torch.no_grad():
            ratio = (log_probability - data["log_probability"][:, :-1]).exp().where(played, 0)
            reward, discount = settings.reward_scale * data["reward"][:, :-1], settings.gamma * data["discount"][:, :-1]
            if settings.reward_clip:
                reward = reward.clamp(-settings.reward_clip, settings.reward_clip)
            target, weight = vtrace(
                value, reward, discount, ratio, settings.rho_max, settings.c_max, settings.trace_decay
            )
            # The gradient of KL(actor, learner). Without it a narrow Gaussian that has left its samples never returns.
            weight += settings.drift_penalty * (played * (1 - ratio)).clamp(min=-1)
        return {
            "policy_loss": -weight * log_probability,
            "value_loss": (value[:, :-1] - target).square() / 2,
            "entropy": policy.entropy()[:, :-1] * played,
            "clipped_ratios": ratio > settings.rho_max + ROUNDING,
        }
