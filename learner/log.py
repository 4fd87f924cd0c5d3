"""The learner's lines in learner.log and metrics.jsonl."""

import time
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

import torch
from torch import Tensor

from learner.context import TrainingContext
from protocol.formats.metrics import prefix_collisions
from protocol.messages import Results, ServerStatus
from protocol.role import RoleContext
from protocol.task_names import task_and_name

GATE_SECONDS = 1.0


class Means:
    """Collects each step's metrics. Tensors stay on their device until the means are taken."""

    def __init__(self) -> None:
        self._values: dict[str, list[Tensor | float]] = defaultdict(list)

    def add(self, metrics: Mapping[str, Tensor | float]) -> None:
        for name, value in metrics.items():
            self._values[name].append(value.detach() if isinstance(value, Tensor) else value)

    def take(self) -> dict[str, float]:
        """Since the last call."""
        means = {name: _mean(values) for name, values in self._values.items()}
        self._values.clear()
        return means


class LearnerLog:
    def __init__(
        self, role_context: RoleContext, context: TrainingContext, interval: float, best_return: float | None
    ) -> None:
        self.best_return = best_return
        self._role_context, self._context, self._interval = role_context, context, interval
        self.metrics = Means()
        self._gate_line, self._gate_logged = "", 0.0
        self._logged, self._updates = time.monotonic(), context.updates
        self._env_steps: int | None = None

    def write_if_due(self, server: ServerStatus | None, last: bool = False) -> None:
        if server is None:
            return
        now = time.monotonic()
        if server.results and (self.best_return is None or server.results.best_return > self.best_return):
            self.best_return = server.results.best_return
        if self._env_steps is None:
            self._env_steps = server.env_steps
        if self._context.updates > self._updates:
            if last or now > self._logged + self._interval:
                self._write_progress(server, now)
        elif closed := [table for table in server.tables.values() if table.inserted < table.min_size]:
            counts = ", ".join(f"{table.inserted}/{table.min_size}" for table in closed)
            self._write_gate(f"Waiting for minimum buffer size ... {counts}", now)
            self._logged, self._env_steps = now, server.env_steps
        elif now > self._logged + 2 * self._interval:
            self._write_gate(f"Waiting for the actors to send more steps ... {server.env_steps} so far", now)

    def _write_gate(self, line: str, now: float) -> None:
        if now > self._gate_logged + (GATE_SECONDS if line != self._gate_line else 6 * self._interval):
            self._role_context.folder.log(line)
            self._gate_line, self._gate_logged = line, now

    def _write_progress(self, server: ServerStatus, now: float) -> None:
        context, seconds = self._context, now - self._logged
        reported = max((report.updates for report in server.reports), default=0)  # the learner's own
        lags = [reported - report.updates for report in server.reports if report.role == "actor" and report.pid]
        values, tasks = _by_task(self.metrics.take())
        values = _with_statistics(values, None if tasks else server.results)
        values |= {
            "mean_return": server.results.mean_return if server.results and not tasks else None,
            "best_return": None if tasks else self.best_return,
            "learning_rate": context.learning_rate,
            "updates_per_second": (context.updates - self._updates) / seconds,
            "steps_per_second": (server.env_steps - (self._env_steps or 0)) / seconds,
            "weight_lag": fmean(lags) if lags else None,
        }
        folder = self._role_context.folder
        where = {"step": context.updates, "env_steps": server.env_steps, "seconds": self._role_context.seconds}
        folder.record("learner", values | where)
        parts = describe_metrics(values)
        folder.log(
            " | ".join([f"step {context.updates:,}", f"env steps {server.env_steps:,}", *parts, "checkpoints/latest"])
        )
        for task, own in tasks.items():
            results = server.task_results.get(task)
            own = _with_statistics(own, results)
            if results:
                own |= {"mean_return": results.mean_return, "best_return": results.best_return}
            folder.record("learner", own | where, task)
            folder.log(" | ".join([f"  {task}", *describe_metrics(own)]))
        self._logged, self._updates, self._env_steps = now, context.updates, server.env_steps


Values = dict[str, float | None]


def _with_statistics(metrics: Values, results: Results | None) -> Values:
    """The algorithm's metrics and the episodes' statistics, under names that the log's own values do not have."""
    metrics = prefix_collisions(metrics, _LABELS, "algorithm/")
    statistics = results.statistics if results else {}
    return {**metrics, **prefix_collisions(statistics, {*_LABELS, *metrics}, "statistics/")}


def _by_task(means: Mapping[str, float]) -> tuple[Values, dict[str, Values]]:
    """The run's own values, and each task's."""
    tasks: dict[str, Values] = defaultdict(dict)
    for key, mean in means.items():
        task, name = task_and_name(key)
        tasks[task][name] = mean
    return tasks.pop("", {}), tasks


_LABELS = {
    "mean_return": "return",
    "best_return": "best",
    "learning_rate": "lr",
    "updates_per_second": "updates/s",
    "steps_per_second": "steps/s",
    "weight_lag": "lag",
}


def describe_metrics(values: Mapping[str, float | None]) -> list[str]:
    return [f"{_LABELS.get(name, name)} {_short(value)}" for name, value in values.items() if value is not None]


def _mean(values: list[Tensor | float]) -> float:
    tensors = [value for value in values if isinstance(value, Tensor)]
    return torch.stack(tensors).float().mean().item() if tensors else fmean(values)


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
