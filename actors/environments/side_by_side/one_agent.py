"""A Gymnasium environment in a process of its own: the calls that it takes there, and a stand-in for it here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actors.environments.hindsight import Relabelling
from actors.environments.side_by_side.processes import Calls
from actors.environments.trial import adapters
from actors.environments.vector import Environments
from protocol.formats.spaces import Spaces
from protocol.interfaces.task import Situation, Task
from protocol.messages import Episode
from protocol.settings import Settings
from protocol.tables import Chunks
from protocol.transport.packing import Array


class CopySeed(np.random.SeedSequence):
    """Seeds a batch of one as the copy `index` of a whole batch would be seeded."""

    def __init__(self, batch: np.random.SeedSequence, index: int) -> None:
        super().__init__(batch.entropy, spawn_key=batch.spawn_key)
        self._index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return CopySeed, (np.random.SeedSequence(self.entropy, spawn_key=self.spawn_key), self._index)

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        return super().generate_state(self._index + n_words, dtype)[self._index :]


@dataclass(frozen=True, slots=True)
class Arrival:
    """A copy's `row` after a step, or None after a reset, and its attributes as a `BatchedEnvironments` of one."""

    row: dict[str, Array] | None
    situation: Situation
    ended: bool
    score: float
    length: int
    episodes: list[Episode]
    raised: dict[int, tuple[float, int, str]]
    relabelled: list[Chunks]


def build(run: Settings, spaces: Spaces, info_keys: Sequence[str]) -> Environments:
    return Environments(run.env, 1, run.actors.threads, info_keys, spaces.reading, spaces)


def reset(copy: Environments, seed: np.random.SeedSequence, relabelling: Relabelling | None = None) -> Arrival:
    copy.reset(seed, relabelling)
    return _arrival(copy, None)


def step(copy: Environments, action: Array, short_episodes: bool = False) -> Arrival:
    copy.short_episodes = short_episodes
    return _arrival(copy, copy.step(action))


def _arrival(copy: Environments, row: dict[str, Array] | None) -> Arrival:
    ended = bool(copy.ended[0])
    episodes = copy.episodes() if ended else []
    score, length = float(copy.scores[0]), int(copy.lengths[0])
    return Arrival(row, copy.situation, ended, score, length, episodes, copy.raised, copy.relabelled)


class EnvironmentApart:
    """A `BatchedEnvironments` of one, which is played by `calls`."""

    count = 1

    def __init__(self, run: Settings, task: Task, calls: Calls) -> None:
        assert task.spaces
        self.time_limit: int | None = calls.attribute("time_limit")
        self._actions = adapters(run.env, task.spaces)[1]
        self._calls = calls

    def reset(self, seed: np.random.SeedSequence) -> None:
        self._calls.send(0, reset, seed)
        self._receive()

    def step(self, actions: Array) -> dict[str, Array]:
        self._calls.send(0, step, actions)
        return self._receive().row or {}

    def _receive(self) -> Arrival:
        arrival: Arrival = self._calls.receive()[0]
        self.situation = arrival.situation
        self.ended = np.array([arrival.ended])
        self.scores = np.array([arrival.score])
        self.lengths = np.array([arrival.length])
        self.raised = arrival.raised
        self._episodes = arrival.episodes
        return arrival

    def random_actions(self, random: np.random.Generator) -> Array:
        return self._actions.random(self.situation, random)

    def episodes(self) -> list[Episode]:
        return self._episodes

    def close(self) -> None:
        self._calls.close()


def concatenated(situations: Sequence[Situation]) -> Situation:
    """The rows of all these situations, as one input for a policy."""
    some = situations[0]
    if len(situations) == 1:
        return some
    frames = {name: np.concatenate([one.frames[name] for one in situations]) for name in some.frames}
    masks = [one.legal for one in situations if one.legal is not None]
    first = np.concatenate([one.first for one in situations])
    return Situation(frames.pop("observation"), np.concatenate(masks) if masks else None, first, parts=frames)
