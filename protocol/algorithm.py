"""What an algorithm gives the runtime. Every interface is batched."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from msgspec.structs import replace
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.errors import InputError
from protocol.graphs import Graph
from protocol.messages import Sample, Sequences, Share
from protocol.settings import Section, Settings
from protocol.tables import Batch, Chunks, Field, TableSpec, Window
from protocol.task import Cut, Situation, Task
from protocol.transport.packing import Array

S = TypeVar("S", bound=Section)
# Whole episodes arrive as they end, a few in each step, so their length says nothing of a message's size.
WHOLE_EPISODE_SLACK = 8


@dataclass(frozen=True)
class Explore:
    """What sets one actor's exploration apart."""

    random: np.random.Generator
    rank: Array  # [environments], each one's place in [0, 1) on a ladder such as Ape-X's epsilons


@dataclass(frozen=True, slots=True)
class Decision:
    action: Array  # [environments], or [environments, actions] if they are continuous
    columns: dict[str, Array] = field(default_factory=dict)  # [environments, ...], passed on to `record`


class Policy(Protocol):
    """Keeps any recurrent state itself, and clears it where `situation.first`."""

    def act(self, situation: Situation, progress: float) -> Decision: ...


@dataclass(frozen=True)
class Read:
    """A batch that a job needs for each of its steps."""

    table: str
    count: int
    fields: list[str] | None = None
    windows: dict[str, Window] = field(default_factory=dict)
    passive: bool = False  # does not count towards the table's ratio
    sequences: bool = False  # whole chunks, as many as fit `count` rows

    def request(self, share: Share | None = None) -> Sample:
        """For the whole batch, or for one learner's share of it."""
        rank, world = (share.rank, share.world) if share else (0, 1)
        parts = (None, Sequences(rank, world)) if self.sequences else (share, None)
        return Sample(self.table, math.ceil(self.count / world), None, self.fields, self.windows, self.passive, *parts)


@dataclass(frozen=True)
class Reanalysis:
    """Work that actors do on stored items between their steps, with the weights that they play with."""

    read: Read
    share: float  # revised items, of those and the played steps together
    reanalyse: Callable[[Mapping[str, Array], float], dict[str, Array]]  # from a batch and the progress to new columns


@dataclass(frozen=True)
class Write:
    """New priorities or column values for sampled items."""

    table: str
    ids: Array
    priority: Tensor | None = None
    columns: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Add:
    """New rows for a table, each an item. They count as no environment steps, and wait for no credit."""

    table: str
    rows: dict[str, Tensor]


@dataclass(frozen=True)
class Outcome:
    # Tensors stay on the device until they are logged. The log shows the means over its interval.
    metrics: dict[str, Tensor | float]
    writes: Sequence[Write | Add] = field(default_factory=list)


class Context(Protocol):
    updates: int  # done so far, by all jobs
    progress: float  # where schedules stand, from 0 to 1
    weights_version: int  # the newest that the actors can have

    def optimize(self, loss: Tensor, *optimizers: Optimizer) -> None:
        """One gradient step, with the run's learning rate and clipping."""


class Job(Protocol):
    """One kind of learner step. It runs whenever all its reads have a batch, whatever other jobs wait for."""

    reads: dict[str, Read]
    state: dict[str, nn.Module | Optimizer]  # what it owns beside the networks; checkpoints hold it

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome: ...


class Algorithm(ABC, Generic[S]):
    """Each role gets a copy, so it holds settings only: no network, no socket."""

    settings_type: ClassVar[type[Section]]
    continuous: ClassVar[bool] = False  # it takes Box actions too
    info_keys: tuple[str, ...] = ()  # keys of a step's `info` that `record` gets, as `info/KEY`, or NaN
    stateless: bool = False  # a policy is cheap to make and remembers nothing, so that ACT can serve it
    scored_by: tuple[str, ...] = ()  # its settings that change how evaluation plays, so that a change resets `best`
    recorded_by: tuple[str, ...] = ()  # its settings that shape the stored targets, which `fit` cannot change

    def __init__(self, settings: S, run: Settings, task: Task) -> None:
        self.settings = settings
        self.run = run
        self.task = task
        if task.continuous and not self.continuous:
            raise InputError(
                f"environment {task.name!r} has Box actions, and {run.algorithm['name']} takes only Discrete ones"
            )

    @property
    @abstractmethod
    def cut(self) -> Cut: ...

    @abstractmethod
    def networks(self) -> nn.ModuleDict:
        """All that is published to the actors, freshly initialised."""

    @abstractmethod
    def tables(self) -> dict[str, TableSpec]: ...

    @abstractmethod
    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> Policy:
        """With `explore=None`, the policy to evaluate. The networks' weights change under it."""

    @abstractmethod
    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        """Turn played rows, which include the policy's columns, into rows for each table.

        Their per-chunk `weights_version` must go with them.
        """

    @abstractmethod
    def jobs(self, networks: nn.ModuleDict) -> Mapping[str, Job]: ...

    def reanalysis(self, networks: nn.ModuleDict, explore: Explore) -> Reanalysis | None:
        return None

    def graphs(self, networks: nn.ModuleDict) -> Mapping[str, Graph]:
        """For `export`. The policy's has the empty name."""
        return {}

    def whole_games(self) -> Cut:
        """A cut for a board game, whose outcome its rows need."""
        assert self.task.game
        return Cut(min(self.task.game.longest, self.run.env.max_moves), whole=True)

    def table(self, fields: Mapping[str, Field], **options: Any) -> TableSpec:
        """A table sized by the run's `[replay]` settings."""
        replay, learner = self.run.replay, self.run.learner
        prefetched = 2 * learner.prefetch * learner.batch_size / (replay.samples_per_insert or np.inf)
        steps_in_message = WHOLE_EPISODE_SLACK if self.cut.whole else self.cut.items
        spec = TableSpec(
            capacity=replay.capacity,
            min_size=replay.min_size,
            samples_per_insert=replay.samples_per_insert,
            slack=steps_in_message * self.run.actors.environments + int(np.ceil(prefetched)),
            max_bytes=replay.max_bytes,
            fields={**fields, "weights_version": Field("int64", per_chunk=True)},
        )
        return replace(spec, **options)
