"""Any algorithm on several tasks at once. It is built once for each, and never learns of the others."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from torch import nn

from learner.multitask.joint import JointJob
from learner.multitask.sharing import SharedNetworks
from protocol.algorithm import Algorithm, Explore, Job, Policy, Reanalysis
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.graphs import Graph
from protocol.settings import Section, Settings
from protocol.tables import Chunks, TableSpec
from protocol.task import Cut
from protocol.task_names import table_of, task_key


class TaskView(Algorithm[Section]):
    """One task's algorithm, on tables of its own and on its view of the shared networks."""

    continuous = True  # each task's own algorithm has checked that

    def __init__(self, name: str, algorithm: Algorithm[Section]) -> None:
        self._name, self._own = name, algorithm
        super().__init__(self._own.settings, self._own.run, self._own.task)
        self.info_keys, self.stateless = self._own.info_keys, self._own.stateless
        self.scored_by, self.recorded_by = self._own.scored_by, self._own.recorded_by

    @property
    def cut(self) -> Cut:
        return self._own.cut

    def networks(self) -> nn.ModuleDict:
        """This task's own networks, before their layers are shared."""
        return self._own.networks()

    def _view(self, networks: nn.ModuleDict) -> nn.ModuleDict:
        return cast(nn.ModuleDict, networks[task_key(self._name)])

    def tables(self) -> dict[str, TableSpec]:
        return {table_of(self._name, table): spec for table, spec in self._own.tables().items()}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> Policy:
        return self._own.policy(self._view(networks), explore)

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        return {table_of(self._name, table): rows for table, rows in self._own.record(chunks).items()}

    def reanalysis(self, networks: nn.ModuleDict, explore: Explore) -> Reanalysis | None:
        own = self._own.reanalysis(self._view(networks), explore)
        return own and replace(own, read=replace(own.read, table=table_of(self._name, own.read.table)))

    def jobs(self, networks: nn.ModuleDict) -> Mapping[str, Job]:
        return self._own.jobs(self._view(networks))

    def graphs(self, networks: nn.ModuleDict) -> Mapping[str, Graph]:
        return self._own.graphs(self._view(networks))


class MultitaskExperiment(Experiment):
    """A run of several tasks, whose networks share every layer that has the same shape in them."""

    def __init__(self, run: Settings, algorithms: Mapping[str, Algorithm[Section]]) -> None:
        for name, algorithm in algorithms.items():
            if algorithm.task.game:
                raise InputError(f"env.id lists the board game {name!r}, and only Gymnasium tasks can share a run")
        super().__init__(run, {name: TaskView(name, algorithm) for name, algorithm in algorithms.items()})

    def networks(self) -> nn.ModuleDict:
        return SharedNetworks({task_key(name): algorithm.networks() for name, algorithm in self.algorithms.items()})

    def jobs(self, networks: nn.ModuleDict) -> Mapping[str, Job]:
        by_name: dict[str, dict[str, Job]] = defaultdict(dict)
        for task, algorithm in self.algorithms.items():
            for name, job in algorithm.jobs(networks).items():
                by_name[name][task] = job
        return {name: JointJob(jobs) for name, jobs in by_name.items()}
