"""Environments with several agents, each in a process of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actors.environments.multi_agent.seats import Consequences, Seats, Views
from actors.environments.side_by_side.one_agent import CopySeed, concatenated
from actors.environments.side_by_side.processes import Calls
from protocol.interfaces.task import Task
from protocol.settings import EnvSettings
from protocol.transport.packing import Array


@dataclass(frozen=True, slots=True)
class _Arrival:
    """What followed a copy's step or reset, and its attributes as `Seats` of one environment."""

    consequences: Consequences
    views: dict[str, Views]
    returns: Array
    lengths: Array


def build(settings: EnvSettings, tasks: Mapping[str, Task]) -> Seats:
    return Seats(settings, tasks, 1)


def _reset(copy: Seats, seed: np.random.SeedSequence) -> _Arrival:
    copy.reset(seed)
    return _Arrival(Consequences(np.zeros_like(copy.returns)), copy.views, copy.returns, copy.lengths)


def _step(copy: Seats, actions: dict[int, Any]) -> _Arrival:
    copy.chosen = [actions]
    return _Arrival(copy.step(), copy.views, copy.returns, copy.lengths)


class SeatsApart(Seats):
    """`Seats` that are played by `calls`. `views` and each step's consequences cover the copies that have answered."""

    def __init__(self, settings: EnvSettings, tasks: Mapping[str, Task], calls: Calls) -> None:
        self._calls = calls
        super().__init__(settings, tasks, calls.count)

    def _open(self, settings: EnvSettings) -> tuple[str, ...]:
        agents: tuple[str, ...] = self._calls.attribute("agents")
        return agents

    def reset(self, seed: np.random.SeedSequence) -> None:
        self.returns = np.zeros((self.count, len(self.agents)))
        self.lengths = np.zeros(self.count, np.int64)
        self.chosen = [{} for _ in range(self.count)]
        for index in range(self.count):
            self._forget(index)
            self._calls.send(index, _reset, CopySeed(seed, index))
        self._receive()

    def step(self) -> Consequences:
        for index, actions in enumerate(self.chosen):
            if actions:
                self._calls.send(index, _step, actions)
                self.chosen[index] = {}
        return self._receive()

    def _receive(self) -> Consequences:
        arrivals: dict[int, _Arrival] = self._calls.receive()
        result = Consequences(np.zeros_like(self.returns))
        for index, arrival in arrivals.items():
            result.rewards[index] = arrival.consequences.rewards[0]
            if arrival.consequences.finished:
                result.finished[index] = arrival.consequences.finished[0]
                self._forget(index)
            self.returns[index] = arrival.returns[0]
            self.lengths[index] = arrival.lengths[0]
        result.truncated = self._gathered({index: one.consequences.truncated for index, one in arrivals.items()})
        self.views = self._gathered({index: one.views for index, one in arrivals.items()})
        return result

    def _gathered(self, views: Mapping[int, Mapping[str, Views]]) -> dict[str, Views]:
        """Turn views by copy and policy into views by policy."""
        by_policy = {
            name: [(index, own[name]) for index, own in views.items() if name in own] for name in self.policies
        }
        return {name: _joined(parts) for name, parts in by_policy.items() if parts}

    def close(self) -> None:
        self._calls.close()


def _joined(parts: Sequence[tuple[int, Views]]) -> Views:
    copies = np.concatenate([views.copies + index for index, views in parts])
    seats = np.concatenate([views.seats for _, views in parts])
    return Views(copies, seats, concatenated([views.situation for _, views in parts]))
