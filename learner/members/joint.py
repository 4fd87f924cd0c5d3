"""One update for all tasks: each task's own job runs, and their losses are summed at every `optimize`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.interfaces.job import Add, Context, Job, Outcome, Write
from protocol.interfaces.task_names import of_task, table_of
from protocol.tables import Batch


@dataclass
class _Optimize:
    """A task's call of `optimize`, at which its job is paused."""

    loss: Tensor
    optimizers: tuple[Optimizer, ...]


class _TaskContext(Context):
    """The `Context` of one task's job. Its `optimize` pauses the job until the step has been taken for all tasks."""

    def __init__(self, context: Context) -> None:
        self.updates = context.updates
        self.steps = context.steps
        self.progress = context.progress
        self.weights_version = context.weights_version
        self.clock = context.clock
        self._context = context

    def optimize(self, loss: Tensor, *optimizers: Optimizer) -> None:
        getcurrent().parent.switch(_Optimize(loss, optimizers))

    def sum_over_learners(self, tensor: Tensor) -> Tensor:
        return self._context.sum_over_learners(tensor)

    def max_over_learners(self, tensor: Tensor) -> Tensor:
        return self._context.max_over_learners(tensor)


class JointJob:
    """Runs one job of each task as a single job. `jobs` is keyed by task.

    The jobs run in turn, as coroutines, each up to its next `optimize`. Each task's loss is weighted by its share of
    the rows, so the gradient is the mean over all tasks' items. Optimizers of the same name are merged into one.
    """

    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self._jobs = jobs
        self._merged: dict[Optimizer, Optimizer] = {}  # from a task's optimizer to the one that steps in its place
        self.state: dict[str, nn.Module | Optimizer] = {}
        self.reads = {
            of_task(task, key): replace(read, table=table_of(task, read.table))
            for task, job in jobs.items()
            for key, read in job.reads.items()
        }
        by_name: dict[str, Optimizer] = {}
        for task, job in jobs.items():
            for name, part in job.state.items():
                if isinstance(part, Optimizer):
                    joint = by_name.setdefault(name, part)
                    _merge_parameters(joint, part)
                    self._merged[part] = joint
                    self.state[name] = joint
                else:
                    self.state[table_of(task, name)] = part

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        total_rows = sum(batch.rows for batch in batches.values())
        row_fractions = {}
        running = {}
        for task, job in self._jobs.items():
            task_batches = {key: batches[of_task(task, key)] for key in job.reads}
            row_fractions[task] = sum(batch.rows for batch in task_batches.values()) / total_rows
            running[task] = greenlet(partial(job.step, task_batches, _TaskContext(context)))

        metrics: dict[str, Tensor | float] = {}
        writes: list[Write | Add] = []
        remarks: dict[str, Tensor] = {}
        while running:
            losses: dict[tuple[Optimizer, ...], list[Tensor]] = defaultdict(list)
            for task, coroutine in list(running.items()):
                result = coroutine.switch()
                if coroutine.dead:
                    del running[task]
                    metrics |= {of_task(task, name): value for name, value in result.metrics.items()}
                    writes += [replace(write, table=table_of(task, write.table)) for write in result.writes]
                    remarks |= {f"{task}: {remark}": holds for remark, holds in result.remarks.items()}
                else:
                    optimizers = tuple(self._merged.get(optimizer, optimizer) for optimizer in result.optimizers)
                    losses[optimizers].append(result.loss * row_fractions[task])
            if losses:
                _optimize({optimizers: torch.stack(each).sum() for optimizers, each in losses.items()}, context)
        return Outcome(metrics, writes, remarks)


def _optimize(losses: Mapping[tuple[Optimizer, ...], Tensor], context: Context) -> None:
    """Take one step, in which each loss trains only the parameters of its own optimizers."""
    if len(losses) == 1:
        ((optimizers, loss),) = losses.items()
        context.optimize(loss, *optimizers)
        return
    # The tasks named different optimizers. A step for one loss would change weights that another's graph still needs,
    # so all gradients are taken first, and passed on as a sum that is linear in the parameters.
    terms = [loss.detach() for loss in losses.values()]  # so that a loss that is not finite is still reported
    for optimizers, loss in losses.items():
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]
        with torch.autocast("cuda" if loss.is_cuda else "cpu", enabled=False):
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                terms.append((parameter * gradient).sum())
    every_optimizer = dict.fromkeys(optimizer for optimizers in losses for optimizer in optimizers)
    context.optimize(torch.stack(terms).sum(), *every_optimizer)


def _merge_parameters(joint: Optimizer, other: Optimizer) -> None:
    """Add to `joint` those parameters of `other` that it lacks, which are the layers that a task does not share."""
    for joint_group, other_group in zip(joint.param_groups, other.param_groups, strict=True):
        joint_group["params"] = list(dict.fromkeys([*joint_group["params"], *other_group["params"]]))
