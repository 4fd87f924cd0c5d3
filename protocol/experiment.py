"""A whole run as the roles see it: its settings, and one algorithm for each task."""

from collections.abc import Mapping

from torch import nn

from protocol.algorithm import Algorithm, Job
from protocol.errors import InputError, unknown
from protocol.settings import Section, Settings
from protocol.tables import TableSpec
from protocol.task import Task


class Experiment:
    """A run of one task. `MultitaskExperiment` extends it to several. Every role's process gets a copy."""

    def __init__(self, run: Settings, algorithms: Mapping[str, Algorithm[Section]]) -> None:
        self.run = run
        self.algorithms = algorithms  # by task id. Pass any of them the whole of `networks()`

    @property
    def multitask(self) -> bool:
        return len(self.algorithms) > 1

    @property
    def tasks(self) -> list[Task]:
        return [algorithm.task for algorithm in self.algorithms.values()]

    def algorithm(self, task: str | None = None) -> Algorithm[Section]:
        """The algorithm of the task with this id. The id may be left out in a run of one task."""
        if task is None:
            if self.multitask:
                raise InputError(f"the run learned several tasks. Choose one as `task`: {', '.join(self.algorithms)}")
            (task,) = self.algorithms
        if task not in self.algorithms:
            raise unknown("task", task, self.algorithms)
        return self.algorithms[task]

    def networks(self) -> nn.ModuleDict:
        """All the networks that the learner publishes, freshly initialised."""
        return self.algorithm().networks()

    def tables(self) -> dict[str, TableSpec]:
        """The replay tables of all tasks."""
        return {name: spec for algorithm in self.algorithms.values() for name, spec in algorithm.tables().items()}

    def jobs(self, networks: nn.ModuleDict) -> Mapping[str, Job]:
        """The learner's jobs, by name."""
        return self.algorithm().jobs(networks)
