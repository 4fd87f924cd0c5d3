"""DQN (Mnih et al., 2015), with the parts of Rainbow (Hessel et al., 2018) and Ape-X (Horgan et al., 2018)."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Annotated, cast

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from protocol.algorithm import Algorithm, Context, Decision, Explore, Outcome, Read, Write
from protocol.graphs import Graph, seen_ports
from protocol.settings import Schedule
from protocol.tables import Batch, Chunks, TableSpec, Window
from protocol.task import Cut, Situation
from protocol.transport.packing import Array
from repertory.estimators.targets import best_legal, importance_weights, n_step, played_targets, project
from repertory.networks.bodies import BodySettings
from repertory.networks.noisy import NoisyLinear, set_noise
from repertory.networks.q_network import QNetwork

TABLE = "steps"


class DQNSettings(BodySettings, frozen=True):
    gamma: Annotated[float, Meta(ge=0, le=1, description="The discount.")] = 0.99
    n_step: Annotated[int, Meta(ge=1, le=256, description="Rewards summed before bootstrapping.")] = 1
    target_period: Annotated[int, Meta(ge=0, description="Updates between copies to the target network. 0: none.")] = (
        500
    )
    double: Annotated[bool, Meta(description="The online network picks the action that the target values.")] = False
    dueling: Annotated[bool, Meta(description="Separate outputs for the state's value and the advantages.")] = False
    prioritized: Annotated[bool, Meta(description="Draw items by their TD error.")] = False
    priority_exponent: Annotated[float, Meta(ge=0, le=2, description="Alpha of prioritized replay.")] = 0.6
    importance_exponent: Annotated[Schedule, Meta(description="Beta of prioritized replay.")] = Schedule(
        start=0.4, end=1.0
    )
    actor_priorities: Annotated[
        bool, Meta(description="Actors give first priorities. Else new items get the highest.")
    ] = False
    categorical: Annotated[bool, Meta(description="Learn a distribution of returns.")] = False
    atoms: Annotated[int, Meta(ge=2, le=1024, description="Points of that distribution.")] = 51
    value_min: Annotated[float, Meta(ge=-1e30, description="Its lowest point.")] = -10.0
    value_max: Annotated[float, Meta(le=1e30, description="Its highest point.")] = 10.0
    noisy: Annotated[bool, Meta(description="Dense layers with learned noise.")] = False
    noise_sigma: Annotated[float, Meta(ge=0, le=100, description="That noise's first scale.")] = 0.5
    epsilon: Annotated[Schedule, Meta(description="Chance of a random action.")] = Schedule(
        start=1.0, end=0.05, over=0.1
    )
    epsilon_spread: Annotated[
        float,
        Meta(ge=0, le=100, description="Environments use epsilon to powers from 1 to 1 plus this. Ape-X: 7."),
    ] = 0.0
    reward_clip: Annotated[float, Meta(ge=0, description="Clip rewards to this size, for learning only. 0 is off.")] = (
        0.0
    )
    huber_delta: Annotated[float, Meta(gt=0, description="The TD error at which the loss turns linear.")] = 1.0
    chunk_length: Annotated[int, Meta(ge=1, le=65_536, description="Steps that an actor plays between sends.")] = 100

    def __post_init__(self) -> None:
        if self.value_min >= self.value_max:
            raise ValueError("value_min must be below value_max")
        if max(self.epsilon.start, self.epsilon.end) > 1:
            raise ValueError("epsilon is a chance, so it cannot be above 1")

    def n_step_terms(self, reward: Tensor, discount: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        clipped = reward.clamp(-self.reward_clip, self.reward_clip) if self.reward_clip else reward
        return n_step(clipped, discount, last, self.gamma)


class DQN(Algorithm[DQNSettings]):
    settings_type = DQNSettings
    stateless = True

    @property
    def cut(self) -> Cut:
        return Cut(self.settings.chunk_length, before=self.task.history - 1, after=self.settings.n_step)

    def networks(self) -> nn.ModuleDict:
        settings = self.settings
        linear = partial(NoisyLinear, sigma=settings.noise_sigma) if settings.noisy else nn.Linear
        body = settings.body_for(self.task, linear)
        support = (
            torch.linspace(settings.value_min, settings.value_max, settings.atoms) if settings.categorical else None
        )
        return nn.ModuleDict({"q": QNetwork(body, self.task.actions, settings.dueling, support, linear)})

    def tables(self) -> dict[str, TableSpec]:
        order = "priority" if self.settings.prioritized else "uniform"
        return {
            TABLE: self.table(self.task.row_fields(), order=order, priority_exponent=self.settings.priority_exponent)
        }

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> "EpsilonGreedy":
        return EpsilonGreedy(cast(QNetwork, networks["q"]), self.settings, explore)

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        if "q_taken" in chunks.rows:
            chunks.priority = self._td_errors(chunks, chunks.rows.pop("q_taken"), chunks.rows.pop("q_best"))
        return {TABLE: chunks}

    def _td_errors(self, chunks: Chunks, q_taken: Array, q_best: Array) -> Array:
        """From the values that the actor computed anyway (Ape-X, appendix F)."""
        return np.asarray(
            np.abs(played_targets(chunks, self.settings.n_step, self.settings.n_step_terms, q_best) - q_taken)
        )

    def jobs(self, networks: nn.ModuleDict) -> dict[str, "QLearning"]:
        n = self.settings.n_step
        steps = Window(tuple(range(n)), mask=False)
        windows = {
            "observation": Window((0, n), self.task.history, mask=False),
            "reward": steps,
            "discount": steps,
            "last": steps,
        }
        if self.task.masked:
            windows["legal"] = Window((n,), mask=False)
        read = Read(TABLE, self.run.learner.batch_size, ["action"], windows)
        return {"q": QLearning(cast(QNetwork, networks["q"]), self.settings, read)}

    def graphs(self, networks: nn.ModuleDict) -> dict[str, Graph]:
        network = cast(QNetwork, networks["q"])
        set_noise(network, False)

        def act(observation: Tensor, legal: Tensor | None = None) -> tuple[Tensor, Tensor]:
            values = network.values(network(observation))
            return best_legal(values, legal), values

        return {"": Graph(act, seen_ports(self.task), {"action": "", "values": "Each action's expected return."})}


class EpsilonGreedy:
    def __init__(self, network: QNetwork, settings: DQNSettings, explore: Explore | None) -> None:
        self._network, self._settings, self._explore = network, settings, explore
        self._device = next(network.parameters()).device
        set_noise(network, explore is not None)

    def act(self, situation: Situation, progress: float) -> Decision:
        settings, explore = self._settings, self._explore
        outputs = self._network(torch.from_numpy(situation.observation).to(self._device))
        values = self._network.values(outputs).cpu().numpy()
        greedy = (values if situation.legal is None else np.where(situation.legal, values, -np.inf)).argmax(1)
        if explore is None:
            return Decision(greedy)
        epsilon = settings.epsilon.at(progress) ** (1 + settings.epsilon_spread * explore.rank)
        is_random = explore.random.random(len(greedy)) < epsilon
        action = np.where(is_random, situation.random_actions(explore.random, values.shape[1]), greedy)
        if not (settings.prioritized and settings.actor_priorities):
            return Decision(action)
        rows = np.arange(len(action))
        return Decision(action, {"q_taken": values[rows, action], "q_best": values[rows, greedy]})


class QLearning:
    def __init__(self, online: QNetwork, settings: DQNSettings, read: Read) -> None:
        self._online, self._settings = online, settings
        self._target = copy.deepcopy(online).requires_grad_(False).eval() if settings.target_period else online
        self._optimizers = settings.optimizers(online, online.body)
        self.reads = {TABLE: read}
        self.state: dict[str, nn.Module | Optimizer] = {**self._optimizers}
        if settings.target_period:
            self.state["target"] = self._target

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        settings, batch = self._settings, batches[TABLE]
        if settings.target_period and context.updates % settings.target_period == 0:
            self._target.load_state_dict(self._online.state_dict())
        losses, errors, values = self.losses(batch.data)
        if settings.prioritized:
            losses = losses * importance_weights(batch, settings.importance_exponent.at(context.progress))
        loss = losses.mean()
        context.optimize(loss, *self._optimizers.values())
        metrics: dict[str, Tensor | float] = {
            "loss": loss,
            "max_q": values.max(),
            "epsilon": settings.epsilon.at(context.progress),
        }
        return Outcome(metrics, [Write(TABLE, batch.ids, errors.abs())] if settings.prioritized else [])

    def losses(self, data: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Each item's loss and TD error, [batch], and its action values, [batch, actions]."""
        online, support = self._online, self._online.support
        with torch.no_grad():
            total, bootstrap_discount = self._settings.n_step_terms(data["reward"], data["discount"], data["last"])
            following = self._bootstrap(data["observation"][:, 1], data["legal"][:, 0] if "legal" in data else None)
            target = total + bootstrap_discount * online.values(following)
        outputs = online(data["observation"][:, 0])
        taken = _of_action(outputs, data["action"].long())
        if support is None:
            losses = functional.huber_loss(taken.squeeze(1), target, reduction="none", delta=self._settings.huber_delta)
        else:
            shifted = project(following.softmax(-1), total[:, None] + bootstrap_discount[:, None] * support, support)
            losses = -(shifted * taken.log_softmax(-1)).sum(-1)
        return losses, target - online.values(taken.detach()), online.values(outputs.detach())

    def _bootstrap(self, frames: Tensor, legal: Tensor | None) -> Tensor:
        """The target network's output for the best legal action: [batch, atoms]."""
        outputs = self._target(frames)
        chooser = self._online(frames) if self._settings.double and self._target is not self._online else outputs
        return _of_action(outputs, best_legal(self._online.values(chooser), legal))


def _of_action(outputs: Tensor, action: Tensor) -> Tensor:
    return outputs.gather(1, action.view(-1, 1, 1).expand(-1, 1, outputs.shape[2])).squeeze(1)
