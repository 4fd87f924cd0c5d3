"""Runs a policy on rows that belong to different callers, each with its own recurrent state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import nn

from actors.environments.multi_agent.agent_ids import member_playing, playing_as
from actors.environments.trial import recorded_task
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.policy import Decision, Explore
from protocol.interfaces.task import Situation, Task
from protocol.interfaces.tensor_policy import Acting
from protocol.settings import Section
from protocol.transport.packing import Array

STATE = "policy/state"  # the array that holds a recurrent policy's state


@dataclass(frozen=True, eq=False)
class ServedPolicy:
    """The policy of a task, or of one of several agents."""

    algorithm: Algorithm[Section]
    agent: str
    task: Task  # as callers see it
    state_size: int

    @staticmethod
    def named(experiment: Experiment, name: str | None, networks: nn.ModuleDict) -> "ServedPolicy":
        """That of the task, or in an environment of several agents of the agent, that has this name."""
        algorithm = experiment.algorithm(None if experiment.tasks[0].agents else name)
        task, agent = algorithm.task, ""
        if task.agents:
            algorithm, agent = algorithm.members[member_playing(algorithm, name, "task")], name or ""
            assert algorithm.task.spaces
            task = recorded_task(algorithm.run.env, algorithm.task.spaces)
        size = algorithm.tensor_policy(networks, False).state_size if algorithm.has_tensor_policy else 0
        return ServedPolicy(algorithm, agent, task, size)

    def situation(self, given: Mapping[str, Array]) -> Situation:
        """`given` has [rows, ...] for each of `Task.frames` with its history, and for `legal` if there are masks."""
        first = np.full(len(given["observation"]), not self.state_size)  # a state is cleared before it is given
        parts = {name: given[name] for name in self.task.for_policy.parts}
        return Situation(given["observation"], given.get("legal"), first, parts=parts)

    def act(
        self, networks: nn.ModuleDict, given: Mapping[str, Array], explore: Explore | None, progress: float
    ) -> tuple[Decision, Array | None]:
        """Decide for each row of `given`, which has STATE if the policy remembers. Also returns the next state."""
        policy = self.algorithm.policy(networks, explore)
        recurrent = cast(Acting, policy) if self.state_size else None
        if recurrent:
            recurrent.state = torch.from_numpy(given[STATE]).to(recurrent.state.device)
        with torch.inference_mode():
            decision = playing_as(policy, self.algorithm.task, self.agent).act(self.situation(given), progress)
        decision = Decision(decision.action.astype(self.task.action_field.dtype), decision.columns)
        return decision, recurrent.state.cpu().numpy() if recurrent else None
