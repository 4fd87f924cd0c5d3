"""A whole run as the roles see it: its settings, and one algorithm for each task."""

from collections.abc import Mapping

from torch import nn

from protocol.errors import InputError, unknown
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.job import Job
from protocol.interfaces.task import Task
from protocol.settings import Section, Settings
from protocol.tables import TableSpec


class Experiment:
    """A run of one task. `MultitaskExperiment` extends it to several. Every role's process gets a copy."""

    def __init__(self, run: Settings, algorithms: Mapping[str, Algorithm[Section]]) -> None:
        self.run = run
        self.algorithms = algorithms  # by task id. Pass any of them the whole of `networks()`
        self.mixed_precision = all(algorithm.mixed_precision for algorithm in algorithms.values())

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

    def max_lags(self) -> dict[str, int]:
        """The bound on lag of each queue that has one."""
        return {
            queue: algorithm.max_lag
            for algorithm in self.algorithms.values()
            if algorithm.max_lag is not None and (queue := algorithm.bounded_queue())
        }

    def lag_bound_job(self, jobs: Mapping[str, Job]) -> str | None:
        """The name of the job in whose updates `max_lag` is counted, or None if there is no bound."""
        queues = self.max_lags()
        if not queues:
            return None
        readers = [(name, read) for name, job in jobs.items() for read in job.reads.values() if read.table in queues]
        if sorted(read.table for _, read in readers) != sorted(queues) or any(read.sequences for _, read in readers):
            raise InputError(
                f"{self.run.algorithm['name']}: max_lag needs exactly one read of the queue, in one job, "
                "such as `unroll_read` gives"
            )
        return readers[0][0]
