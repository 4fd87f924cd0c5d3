"""A policy as one function of tensors, from which the runtime derives acting, `load`, ACT and the export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from protocol.compiling.compiled import Compiled
from protocol.compiling.recording import Function, Tensors
from protocol.errors import InputError
from protocol.interfaces.clock import Clock
from protocol.interfaces.graphs import Graph, Port, seen_ports
from protocol.interfaces.inputs import Input, network_input
from protocol.interfaces.policy import Decision, Explore, Prediction
from protocol.interfaces.task import Situation, Task
from protocol.settings import Schedule
from protocol.transport.packing import Array

STATE = "state"  # the column, and the exported input, that holds the recurrent state before a step
NEXT_STATE = "next_state"
HELD = "held noise"


@dataclass(frozen=True)
class Noise:
    """Tells a policy to explore, and how much. It draws its random numbers from torch's generator."""

    clock: Clock  # gives schedules, such as that of epsilon
    rank: Tensor  # [environments], in [0, 1): how much each one explores, as for Ape-X's ladder of epsilons
    held: Tensor | None = None  # [environments, task.actions], standard normal, if the policy has `held_steps`


@dataclass(frozen=True)
class Output:
    """One step of a `TensorPolicy`. Every tensor has a first axis of environments."""

    action: Tensor
    state: Tensor | None = None  # for the next step, if the policy has a `state_size`
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # to store with the step, such as a log-probability
    # Functions, so that actors do not pay for them. A loaded agent offers `value` and `probabilities`.
    estimates: Mapping[str, Callable[[], Tensor | None]] = field(default_factory=dict)


class TensorPolicy(nn.Module):
    """Subclass it, keep the networks that it uses as attributes, and write `forward`. It must keep no state itself."""

    state_size: int = 0  # of its recurrent state, which the runtime keeps, clears at an episode's start and records
    exported: Mapping[str, str] = {}  # the estimates that an exported file gives, with their descriptions
    always_samples: bool = False  # whether it gets `noise` in evaluation too, as a mixed strategy must
    held_steps: Schedule | None = None  # for how many steps, on average, an actor keeps each one's `noise.held`

    def forward(self, observation: Input, legal: Tensor | None, state: Tensor, noise: Noise | None) -> Output:
        """Choose actions: exploring ones with `noise`, and otherwise the best.

        observation: [environments, history, *frame]. legal: [environments, actions], or None without masks.
        state: [environments, state_size], zeros at an episode's start.
        """
        raise NotImplementedError


class Acting:
    """Runs a `TensorPolicy` as a `Policy`, and owns its recurrent state. It hands on no privileged part."""

    def __init__(self, policy: TensorPolicy, task: Task, explore: Explore | None) -> None:
        self._policy = policy
        self._task = task.for_policy
        self._names = list(self._task.frames)
        self.state_size = policy.state_size
        self._device = next(policy.parameters(), torch.empty(0)).device
        self._records_state = explore is not None and policy.state_size > 0
        self._clock = Clock(self._device)
        self._noise = None
        if explore or policy.always_samples:
            rank = torch.tensor(explore.rank if explore else [0], dtype=torch.float32, device=self._device)
            self._noise = Noise(self._clock, rank)
        self._held = None
        if explore and policy.held_steps:
            self._held = torch.randn(len(explore.rank), task.actions, device=self._device)
        self._step: Function = self._decide
        if explore and explore.compiler:
            self._step = Compiled(type(policy).__name__, self._decide, explore.compiler, self._clock)
        self.state = torch.zeros(0, policy.state_size, device=self._device)  # after the latest step

    @torch.inference_mode()
    def act(self, situation: Situation, progress: float) -> Decision:
        return self._act(self._step, situation, progress)

    @torch.inference_mode()
    def act_in(self, copies: Array, situation: Situation, progress: float) -> Decision:
        """As `act` while exploring, for only some of the environments. `situation` has a row for each of `copies`."""
        noise, states = self._noise, self.state
        assert noise
        if len(states) != len(noise.rank):
            states = states.new_zeros(len(noise.rank), self._policy.state_size)
        self._noise, self.state = Noise(self._clock, noise.rank[copies]), states[copies]
        decision = self._act(self._decide, situation, progress, copies)  # eagerly, as its size changes
        self.state = states.index_put((torch.from_numpy(copies).to(self._device),), self.state)
        self._noise = noise
        return decision

    def act_from(self, state: Array, situation: Situation, progress: float) -> tuple[Decision, Array]:
        """As `act`, for a caller that keeps each row's recurrent state, and clears it. Also returns the next one."""
        self.state = torch.from_numpy(state).to(self._device)
        decision = self.act(replace(situation, first=np.zeros_like(situation.first)), progress)
        return decision, self.state.cpu().numpy()

    def _act(self, step: Function, situation: Situation, progress: float, copies: Array | None = None) -> Decision:
        self._clock.set(progress)
        inputs = self._inputs(situation) | self._held_noise(situation.first, progress, copies)
        columns = dict(step(inputs))
        self.state = columns.pop(NEXT_STATE, self.state)
        if self._records_state:
            columns[STATE] = inputs[STATE]
        arrays = {name: column.cpu().numpy() for name, column in columns.items()}
        return Decision(arrays.pop("action"), arrays)

    def _held_noise(self, first: Array, progress: float, copies: Array | None) -> dict[str, Tensor]:
        """Draw some environments' noise anew. A batch that is not the actor's own environments gets none."""
        steps, held = self._policy.held_steps, self._held
        if held is None or steps is None or (copies is None and len(first) != len(held)):
            return {}
        rows = torch.arange(len(held)) if copies is None else torch.from_numpy(copies)
        due = rows[torch.from_numpy(first) | (torch.rand(len(rows)) * steps.at(progress) < 1)].to(self._device)
        self._held = held = held.index_put((due,), torch.randn_like(held[due]))
        return {HELD: held[rows.to(self._device)]}

    @torch.inference_mode()
    def predict(self, situation: Situation) -> Prediction:
        estimates = _forward(self._policy, self._task, self._inputs(situation), None).estimates
        return Prediction(**{name: estimates[name]() for name in ("probabilities", "value") if name in estimates})

    def _inputs(self, situation: Situation) -> dict[str, Tensor]:
        """The situation, and the state with which the policy meets it, under the names of an export's inputs."""
        frames = situation.frames
        inputs = {name: torch.as_tensor(frames[name], device=self._device) for name in self._names}
        if situation.legal is not None:
            inputs["legal"] = torch.as_tensor(situation.legal, device=self._device)
        if not self._policy.state_size:
            return inputs
        if situation.first.all():  # an evaluation may bring another number of environments
            return inputs | {STATE: self.state.new_zeros(len(situation.first), self._policy.state_size)}
        return inputs | {STATE: self.state * ~torch.from_numpy(situation.first).to(self._device)[:, None]}

    def _decide(self, inputs: Tensors) -> Tensors:
        noise = replace(self._noise, held=inputs[HELD]) if self._noise and HELD in inputs else self._noise
        output = _forward(self._policy, self._task, inputs, noise)
        results = {"action": output.action, **output.columns}
        return results | {NEXT_STATE: cast(Tensor, output.state)} if self._policy.state_size else results


def _forward(policy: TensorPolicy, task: Task, inputs: Tensors, noise: Noise | None) -> Output:
    state = inputs[STATE] if policy.state_size else inputs["observation"].flatten(1)[:, :0].float()
    output: Output = policy(network_input(task, inputs), inputs.get("legal"), state, noise)
    name, action_shape = type(policy).__name__, task.action_field.shape
    if output.action.shape[1:] != action_shape:
        found = list(output.action.shape[1:])
        raise InputError(f"{name} gives each environment an action of shape {found}, not {list(action_shape)}")
    if policy.state_size and (output.state is None or output.state.shape[1:] != (policy.state_size,)):
        raise InputError(f"{name} has a state_size, so its Output needs a state of [environments, {policy.state_size}]")
    return output


def graph_of(policy: TensorPolicy, task: Task, samples: bool) -> Graph:
    """The policy as `repertory export` writes it. If it `samples`, also with the noise of a run's end."""
    task = task.for_policy
    inputs = seen_ports(task)
    outputs = {"action": "", **policy.exported}
    if policy.state_size:
        inputs[STATE] = Port("float32", (policy.state_size,), "Zeros at an episode's start, then `next_state`.")
        outputs[NEXT_STATE] = "The recurrent state, to pass as `state` at the next step."

    def step(noise: Noise | None, **ports: Tensor) -> Sequence[Tensor]:
        output = _forward(policy, task, ports, noise)
        results = [output.action, *(output.estimates[name]() for name in policy.exported)]
        return cast(list[Tensor], [*results, output.state] if policy.state_size else results)

    noise = Noise(Clock(torch.device("cpu"), progress=1.0), torch.zeros(1))
    return Graph(partial(step, None), inputs, outputs, sampled=partial(step, noise) if samples else None)
