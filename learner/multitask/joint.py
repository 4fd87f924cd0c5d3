"""One step for all tasks, from the same job of each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.algorithm import Add, Context, Job, Outcome, Write
from protocol.tables import Batch
from protocol.task_names import of_task, table_of


@dataclass
class _Deferring:
    """A context that keeps the losses in place of stepping."""

    updates: int
    progress: float
    weights_version: int
    losses: list[Tensor] = field(default_factory=list)

    def optimize(self, loss: Tensor, *optimizers: Optimizer) -> None:
        self.losses.append(loss)


class JointJob:
    """The gradient is the sum over all tasks' items, divided by their number. All the optimizers step together."""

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
                    self.state[name] = _take_over(self._optimizers.setdefault(name, part), part)
                else:
                    self.state[table_of(task, name)] = part

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        total = sum(batch.rows for batch in batches.values())
        losses: list[Tensor] = []
        metrics: dict[str, Tensor | float] = {}
        writes: list[Write | Add] = []
        for task, job in self._jobs.items():
            own = {key: batches[of_task(task, key)] for key in job.reads}
            deferring = _Deferring(context.updates, context.progress, context.weights_version)
            outcome = job.step(own, deferring)
            losses += [loss * (sum(batch.rows for batch in own.values()) / total) for loss in deferring.losses]
            metrics |= {of_task(task, name): value for name, value in outcome.metrics.items()}
            writes += [replace(write, table=table_of(task, write.table)) for write in outcome.writes]
        context.optimize(torch.stack(losses).sum(), *self._optimizers.values())
        return Outcome(metrics, writes)


def _take_over(joint: Optimizer, own: Optimizer) -> Optimizer:
    """The first task's optimizer gains the parameters that only this task has."""
    for ours, theirs in zip(joint.param_groups, own.param_groups, strict=True):
        ours["params"] = list(dict.fromkeys([*ours["params"], *theirs["params"]]))
    return joint
