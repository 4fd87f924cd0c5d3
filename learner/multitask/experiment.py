"""Any algorithm on several tasks at once. Each task gets its own instance, which is unaware of the others."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from torch import Tensor, nn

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
    """Wraps one task's algorithm: prefixes its table names with the task, and hands it only that task's networks."""

    continuous = True  # the wrapped algorithm has already refused Box actions if it cannot take them

    def __init__(self, name: str, algorithm: Algorithm[Section]) -> None:
        super().__init__(algorithm.settings, algorithm.run, algorithm.task)
        self._name = name
        self._algorithm = algorithm
        self.max_lag = algorithm.max_lag
        self.info_keys = algorithm.info_keys
        self.stateless = algorithm.stateless
        self.samples = algorithm.samples
        self.scored_by = algorithm.scored_by
        self.recorded_by = algorithm.recorded_by

    @property
    def cut(self) -> Cut:
        return self._algorithm.cut

    def networks(self) -> nn.ModuleDict:
        """This task's own networks, before their layers are shared."""
        return self._algorithm.networks()

    def _task_networks(self, networks: nn.ModuleDict) -> nn.ModuleDict:
        return cast(nn.ModuleDict, networks[task_key(self._name)])

    def tables(self) -> dict[str, TableSpec]:
        return {table_of(self._name, table): spec for table, spec in self._algorithm.tables().items()}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> Policy:
        return self._algorithm.policy(self._task_networks(networks), explore)

    def agent_policy(self, networks: nn.ModuleDict, explore: Explore | None, state: Mapping[str, Tensor]) -> Policy:
        """Hands on the tensors of this task's jobs, under the names that they have in a run of one task."""
        own_part = re.compile(re.escape(table_of(self._name, "")) + "(?=/)")
        own = {own_part.sub("", name, count=1): tensor for name, tensor in state.items() if own_part.search(name)}
        return self._algorithm.agent_policy(self._task_networks(networks), explore, own)

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        return {table_of(self._name, table): rows for table, rows in self._algorithm.record(chunks).items()}

    def reanalysis(self, networks: nn.ModuleDict, explore: Explore) -> Reanalysis | None:
        reanalysis = self._algorithm.reanalysis(self._task_networks(networks), explore)
        if reanalysis is None:
            return None
        read = replace(reanalysis.read, table=table_of(self._name, reanalysis.read.table))
        return replace(reanalysis, read=read)

    def jobs(self, networks: nn.ModuleDict) -> Mapping[str, Job]:
        return self._algorithm.build_jobs(self._task_networks(networks))

    def graphs(self, networks: nn.ModuleDict) -> Mapping[str, Graph]:
        return self._algorithm.graphs(self._task_networks(networks))


class MultitaskExperiment(Experiment):
    """A run of several tasks, whose networks share every layer that has the same shape in them."""

    def __init__(self, run: Settings, algorithms: Mapping[str, Algorithm[Section]]) -> None:
        for name, algorithm in algorithms.items():
            if algorithm.task.game:
                raise InputError(f"env.id lists the board game {name!r}, and only Gymnasium tasks can share a run")
        super().__init__(run, {name: TaskView(name, algorithm) for name, algorithm in algorithms.items()})
        self.mixed_precision = all(algorithm.mixed_precision for algorithm in algorithms.values())

    def networks(self) -> nn.ModuleDict:
        return SharedNetworks({task_key(name): algorithm.networks() for name, algorithm in self.algorithms.items()})

    def jobs(self, networks: nn.ModuleDict) -> Mapping[str, Job]:
        """Join the tasks' jobs of the same name, so that one update trains on all tasks."""
        by_name: dict[str, dict[str, Job]] = defaultdict(dict)
        for task, algorithm in self.algorithms.items():
            for name, job in algorithm.jobs(networks).items():
                by_name[name][task] = job
        return {name: JointJob(jobs) for name, jobs in by_name.items()}
