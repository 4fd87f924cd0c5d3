"""Tells a policy that several agents share which of them it plays.

An agent's code extends the last axis of the policy's `observation`: a vector by some values, an image by some planes.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actors.environments.trial import recorded_task
from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.graphs import Graph, Port, seen_ports
from protocol.interfaces.members import member_name
from protocol.interfaces.policy import Decision, Policy, Prediction
from protocol.interfaces.task import OneHots, Situation, Task
from protocol.settings import EnvSettings, Section
from protocol.tables import Field
from protocol.transport.packing import Array

MAX_ONE_HOT = 32  # for more agents, and in an image, a code is the agent's index in binary


def agent_codes(task: Task) -> Array | None:
    """[agents, width]: the code of each of the task's agents. None if its policy is not told which one it plays."""
    count = len(task.agents)
    if not (task.spaces and task.spaces.reading.agent_ids and count > 1):
        return None
    if len(task.frame.shape) == 1 and count <= MAX_ONE_HOT:
        return np.eye(count, dtype=task.frame.dtype)
    bits = np.arange(count)[:, None] >> np.arange((count - 1).bit_length()) & 1
    return np.asarray(bits * round(1 / task.scale), task.frame.dtype)


def widened(task: Task) -> Task:
    """An environment's task, with room in its frame for the agent's code."""
    codes = agent_codes(task)
    if codes is None:
        return task
    width = codes.shape[1]
    *sides, channels = task.frame.shape
    task = replace(task, frame=Field(task.frame.dtype, (*sides, channels + width)), blank=False)
    if task.layout:
        task = replace(task, layout={**task.layout, "agent's code": (width,)})
    if task.one_hots:
        sizes = np.diff(task.one_hots.starts, append=channels).tolist()
        one_hots = OneHots(sizes + ([width] if width == len(codes) else [1] * width))
        task = replace(task, one_hots=one_hots, indexed=one_hots if task.indexed else None)
    return task


def with_codes(situation: Situation, codes: Array) -> Situation:
    """Append `codes` to the observations. It is [rows, width], or [1, width] for one agent in all rows."""
    observation = situation.observation
    planes = codes.reshape(len(codes), *[1] * (observation.ndim - 2), -1)
    planes = np.broadcast_to(planes, (*observation.shape[:-1], codes.shape[1]))
    return replace(situation, observation=np.concatenate([observation, planes], -1))


def member_playing(algorithm: Algorithm[Section], agent: str | None, argument: str) -> str:
    """The name of the member that plays `agent`, which may be a policy's name, or None, where that is clear enough.

    `argument` is the user's name for `agent`.
    """
    members = algorithm.members
    if agent is None and len(members) > 1:
        raise InputError(f"the run learned several policies. Choose one as `{argument}`: {', '.join(members)}")
    name = next(iter(members)) if agent is None else member_name(algorithm, agent)
    task = members[name].task
    if agent not in task.agents and agent_codes(task) is not None:
        choices = ", ".join(task.agents)
        raise InputError(f"these agents share a policy, and may act differently. Choose one as `{argument}`: {choices}")
    return name


def playing_as(policy: Policy, task: Task, agent: str) -> Policy:
    """The policy of one of the task's agents, which takes that agent's plain observations."""
    codes = agent_codes(task)
    if codes is None:
        return policy
    kind = _PredictingAs if hasattr(policy, "predict") else _ActingAs
    return kind(policy, codes[[task.agents.index(agent)]])


class _ActingAs:
    def __init__(self, policy: Any, code: Array) -> None:
        self._policy = policy
        self._code = code

    def act(self, situation: Situation, progress: float) -> Decision:
        decision: Decision = self._policy.act(with_codes(situation, self._code), progress)
        return decision


class _PredictingAs(_ActingAs):
    def predict(self, situation: Situation) -> Prediction:
        prediction: Prediction = self._policy.predict(with_codes(situation, self._code))
        return prediction


def with_agent_input(graph: Graph, settings: EnvSettings, task: Task) -> Graph:
    """The graph of a task's policy, made to take plain observations and each one's agent as an index."""
    codes = agent_codes(task)
    if codes is None or "observation" not in graph.inputs:
        return graph
    assert task.spaces
    names = ", ".join(f"{index} for {agent}" for index, agent in enumerate(task.agents))
    inputs = {
        **graph.inputs,
        "observation": seen_ports(recorded_task(settings, task.spaces))["observation"],
        "agent": Port("int64", (), f"The agent that acts: {names}."),
    }

    def function(observation: Tensor, agent: Tensor, **others: Tensor) -> Any:
        planes = torch.from_numpy(codes)[agent]
        for _ in range(observation.ndim - 2):
            planes = planes[:, None]
        planes = planes.expand(-1, *observation.shape[1:-1], -1)
        return graph.function(observation=torch.cat([observation, planes], -1), **others)

    return replace(graph, function=function, inputs=inputs)
