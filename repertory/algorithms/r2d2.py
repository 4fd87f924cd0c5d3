"""R2D2 (Kapturowski et al., 2019): DQN with an LSTM, trained on replayed sequences with stored state and burn-in.

A sequence is one chunk and one item. Its rows are `burn_in` that only warm the LSTM up, `chunk_length` that are trained
on, and `n_step` to bootstrap from. It may span several episodes.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, cast

import torch
from msgspec import Meta
from msgspec.structs import replace
from torch import Tensor, nn

from protocol.errors import InputError
from protocol.interfaces.inputs import Input, network_input
from protocol.interfaces.job import Columns, Context, Read
from protocol.interfaces.task import Cut, Task
from protocol.interfaces.tensor_policy import Noise, Output, TensorPolicy
from protocol.settings import Settings
from protocol.tables import Chunks, Field, TableSpec, Window
from protocol.transport.packing import Array
from repertory.algorithms.dqn import DQN, TABLE, DQNSettings, EpsilonGreedy, QLearning, select_action
from repertory.estimators.targets import best_legal, n_step_in_sequences
from repertory.networks.q_network import QNetwork


class R2D2Settings(DQNSettings, frozen=True):
    lstm: Annotated[int, Meta(ge=0, le=16_384, description="Units of the LSTM core. 0: no memory.")] = 64
    burn_in: Annotated[
        int,
        Meta(ge=0, le=4096, description="Steps before a sequence that refresh its stored LSTM state, without loss."),
    ] = 4
    priority_max_weight: Annotated[
        float,
        Meta(
            ge=0,
            le=1,
            description="Weight of a sequence's largest TD error in its priority (eta). Its mean error has the rest.",
        ),
    ] = 0.9

    def sequence_priority(self, td_errors: Tensor, played: Tensor) -> Tensor:
        """Return each sequence's priority, [batch]. td_errors, played: [batch, time], False at `last` rows."""
        errors = td_errors.abs() * played
        mean = errors.sum(1) / played.sum(1).clamp(min=1)
        return self.priority_max_weight * errors.amax(1) + (1 - self.priority_max_weight) * mean


class R2D2(DQN):
    """Actors store overlapping sequences, each with the LSTM's state at the first step of its burn-in."""

    settings_type = R2D2Settings
    settings: R2D2Settings
    stateless = False
    fits_any_rows = False  # its LSTM takes the previous action as a one-hot
    defaults: ClassVar[Mapping[str, Any]] = {  # replay and batches count sequences
        **DQN.defaults,
        "algorithm.hidden": [64],
        "algorithm.chunk_length": 16,
        "algorithm.n_step": 5,
        "algorithm.target_period": 25,
        "algorithm.hindsight": 0,
        "algorithm.prioritized": True,
        "algorithm.priority_exponent": 0.9,
        # It ends at 1, as any less leaves a rare large reward counted too often.
        "algorithm.importance_exponent": {"start": 0.6, "end": 1, "over": 0.5},
        "algorithm.epsilon": {"start": 1.0, "end": 0.3, "over": 0.1},
        "algorithm.epsilon_spread": 4,
        "actors.environments": 32,
        "replay.capacity": 10_000,
        "replay.min_size": 200,
        "replay.samples_per_insert": 8,
        "learner.batch_size": 32,
        "learner.learning_rate": {"start": 3e-3, "end": 1e-4},
        "learner.publish_every": 10,
        "stop.steps": 300_000,
    }

    def __init__(self, settings: R2D2Settings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if task.game:
            raise InputError(f"r2d2 has nothing to remember in {task.name}, whose observation is the whole position")
        if self.hindsight:
            raise InputError("algorithm.hindsight must be 0 for r2d2, whose stored states belong to the real goals")

    @property
    def cut(self) -> Cut:
        # The burn-in's first step needs its frame stack, and the row that holds its previous action.
        before = self.settings.burn_in + max(self.task.history - 1, 1)
        return Cut(
            self.settings.chunk_length, before, after=self.settings.n_step, unroll=True, burn_in=self.settings.burn_in
        )

    def networks(self) -> nn.ModuleDict:
        return nn.ModuleDict({"q": self.settings.q_network(self.task, self.settings.lstm)})

    def tables(self) -> dict[str, TableSpec]:
        table = replace(super().tables()[TABLE], cut=self.cut)
        state = Field("float32", (2 * self.settings.lstm,), per_chunk=True)
        return {TABLE: replace(table, fields=table.fields | {"state": state}) if self.settings.lstm else table}

    def tensor_policy(self, networks: nn.ModuleDict, exploring: bool) -> TensorPolicy:
        return RecurrentEpsilonGreedy(cast(QNetwork, networks["q"]), self.settings, exploring, self.task.actions)

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        state = chunks.rows.pop("state")
        if self.settings.lstm:  # the rest is the previous action, which a sequence's rows hold
            chunks.rows["state"] = state[:, : 2 * self.settings.lstm]
        return super().record(chunks)

    def _priorities(self, chunks: Chunks, q_taken: Array, q_best: Array) -> Array:
        """Return the priority of each row's sequence, from the Q-values that the actor acted on."""
        settings, cut = self.settings, self.cut
        width = cut.before + cut.length + cut.after
        reward, discount, last, taken, best = (
            torch.from_numpy(column).view(-1, width)[:, cut.before :]
            for column in (chunks.rows["reward"], chunks.rows["discount"], chunks.rows["last"], q_taken, q_best)
        )
        reward_sum, bootstrap_discount, bootstrap_row = n_step_in_sequences(
            reward, discount, last, settings.n_step, settings.n_step_terms
        )
        target = reward_sum + bootstrap_discount * best.gather(1, bootstrap_row)
        target -= settings.gap_penalty(taken, best)[:, : cut.length]
        td_errors = settings.rescale(target) - settings.rescale(taken[:, : cut.length])
        return settings.sequence_priority(td_errors, ~last[:, : cut.length]).numpy().repeat(width)

    def jobs(self, networks: nn.ModuleDict) -> dict[str, QLearning]:
        settings = self.settings
        end = settings.chunk_length + settings.n_step
        windows = self.task.observation_windows(range(-settings.burn_in, end))
        steps = Window(tuple(range(-settings.burn_in - 1, end)), mask=False)
        windows |= dict.fromkeys(("action", "reward", "discount", "last"), steps)
        if self.task.masked:
            windows["legal"] = Window(tuple(range(end)), mask=False)
        read = Read(TABLE, self.run.learner.batch_size, ["state"] if settings.lstm else [], windows)
        return {"q": RecurrentQLearning(cast(QNetwork, networks["q"]), self.task, settings, read)}


class RecurrentEpsilonGreedy(EpsilonGreedy):
    """Its state is the LSTM's, and then the previous action as a one-hot."""

    def __init__(self, network: QNetwork, settings: R2D2Settings, exploring: bool, actions: int) -> None:
        super().__init__(network, settings, exploring)
        self._actions = actions
        self.state_size = 2 * settings.lstm + actions

    def forward(self, observation: Input, legal: Tensor | None, state: Tensor, noise: Noise | None) -> Output:
        memory, previous_action = state.split_with_sizes([self.state_size - self._actions, self._actions], 1)
        first = torch.zeros_like(state[:, :1]).bool()  # the runtime has cleared the state
        outputs, memory = self.network.unroll(observation[:, None], previous_action[:, None], first, memory)
        output = self.choose(outputs[:, 0], legal, noise)
        return dataclasses.replace(output, state=torch.cat([memory, one_hot(output.action, self._actions)], 1))


class RecurrentQLearning(QLearning):
    """DQN's job, with a sequence for an item."""

    _settings: R2D2Settings

    def _count_observations(self, data: Columns, context: Context) -> Columns:
        burn_in, n_step = self._settings.burn_in, self._settings.n_step
        frames = network_input(self._task, data)[:, burn_in:-n_step]
        self._online.normalizer.update(frames, context, counted=~data["last"][:, 1 + burn_in : -n_step])
        return {}

    def terms(self, data: Columns) -> tuple[dict[str, Tensor], Tensor]:
        """Return each sequence's mean `loss`, its priority as `td_error`, and its Q-values, [batch, time, actions].

        Observations start with the burn-in, and `legal` after it. The other columns start one row before the burn-in.
        """
        settings, online, length = self._settings, self._online, self._settings.chunk_length
        action, reward, discount, last = (
            data[name][:, 1 + settings.burn_in :] for name in ("action", "reward", "discount", "last")
        )
        outputs = self._unroll(online, data)
        with torch.no_grad():
            reward_sum, bootstrap_discount, bootstrap_row = n_step_in_sequences(
                online.rewards(reward), discount, last, settings.n_step, settings.n_step_terms
            )
            target_outputs = outputs if self._target is online else self._unroll(self._target, data)
            selection_values = online.values(outputs if settings.double else target_outputs).flatten(0, 1)
            best = best_legal(selection_values, data["legal"].flatten(0, 1) if "legal" in data else None)
            best_outputs = torch.unflatten(select_action(target_outputs.flatten(0, 1), best), 0, last.shape)
            bootstrap = best_outputs.take_along_dim(bootstrap_row[..., None], 1)
        action, values = action[:, :length].flatten().long(), online.values(outputs.detach())
        legal = data["legal"][:, :length].flatten(0, 1) if "legal" in data else None
        reward_sum = self._less_gap(reward_sum.flatten(), values[:, :length].flatten(0, 1), action, legal)
        taken = select_action(outputs[:, :length].flatten(0, 1), action)
        terms = self._td_terms(taken, reward_sum, bootstrap_discount.flatten(), bootstrap.flatten(0, 1))
        played = ~last[:, :length]
        terms["loss"] = (terms["loss"].view_as(played) * played).mean(1)
        terms["td_error"] = settings.sequence_priority(terms["td_error"].view_as(played), played)
        return terms, values

    def _unroll(self, network: QNetwork, data: Mapping[str, Tensor]) -> Tensor:
        """Run `network` from the stored state, and return its outputs after the burn-in, which gets no gradient."""
        burn_in = self._settings.burn_in
        state = data["state"] if self._settings.lstm else data["reward"][:, :0]
        frames = network_input(self._task, data)
        previous_action = one_hot(data["action"][:, :-1], self._task.actions)
        first = data["last"][:, :-1]
        if burn_in:
            with torch.no_grad():
                _, state = network.unroll(frames[:, :burn_in], previous_action[:, :burn_in], first[:, :burn_in], state)
        return network.unroll(frames[:, burn_in:], previous_action[:, burn_in:], first[:, burn_in:], state)[0]


def one_hot(action: Tensor, actions: int) -> Tensor:
    """[...] to [..., actions]. Unlike torch's own, it does not wait for the device to check the values."""
    return (action[..., None] == torch.arange(actions, device=action.device)).float()
