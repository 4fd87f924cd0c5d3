"""One update for all tasks, from the summed losses of each task's own job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.algorithm import Add, Context, Job, Outcome, Write
from protocol.tables import Batch
from protocol.task_names import of_task, table_of


@dataclass
class _LossCollector:
    """A `Context` whose `optimize` only collects the loss, so that the optimizers step once for all tasks."""

    updates: int
    progress: float
    weights_version: int
    sum_over_learners: Callable[[Tensor], Tensor]
    losses: list[Tensor] = field(default_factory=list)

    def optimize(self, loss: Tensor, *optimizers: Optimizer) -> None:
        self.losses.append(loss)


class JointJob:
    """Runs one job of each task as a single job. `jobs` is keyed by task.

    Each task's loss is weighted by its share of the rows, so the gradient is the mean over all tasks' items. Optimizers
    of the same name are merged into one, and all optimizers step together.
    """

    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self._jobs = jobs
        self._optimizers: dict[str, Optimizer] = {}
        self.state: dict[str, nn.Module | Optimizer] = {}
        self.reads = {
            of_task(task, key): replace(read, table=table_of(task, read.table))
            for task, job in jobs.items()
            for key, read in job.reads.items()
        }
        for task, job in jobs.items():
            for name, part in job.state.items():
                if isinstance(part, Optimizer):
                    joint = self._optimizers.setdefault(name, part)
                    _merge_parameters(joint, part)
                    self.state[name] = joint
                else:
                    self.state[table_of(task, name)] = part

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        total_rows = sum(batch.rows for batch in batches.values())
        losses: list[Tensor] = []
        metrics: dict[str, Tensor | float] = {}
        writes: list[Write | Add] = []
        for task, job in self._jobs.items():
            task_batches = {key: batches[of_task(task, key)] for key in job.reads}
            collector = _LossCollector(
                context.updates, context.progress, context.weights_version, context.sum_over_learners
            )
            outcome = job.step(task_batches, collector)
            row_fraction = sum(batch.rows for batch in task_batches.values()) / total_rows
            losses += [loss * row_fraction for loss in collector.losses]
            metrics |= {of_task(task, name): value for name, value in outcome.metrics.items()}
            writes += [replace(write, table=table_of(task, write.table)) for write in outcome.writes]
        context.optimize(torch.stack(losses).sum(), *self._optimizers.values())
        return Outcome(metrics, writes)


def _merge_parameters(joint: Optimizer, other: Optimizer) -> None:
    """Add to `joint` those parameters of `other` that it lacks, which are the layers that a task does not share."""
    for joint_group, other_group in zip(joint.param_groups, other.param_groups, strict=True):
        joint_group["params"] = list(dict.fromkeys([*joint_group["params"], *other_group["params"]]))
