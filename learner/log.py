"""The learner's lines in learner.log, and its rows in metrics.jsonl."""

import time
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from learner.update import Trainer
from learner.vitals import Vitals
from protocol.formats.metrics import prefix_collisions
from protocol.interfaces.task_names import task_and_name
from protocol.messages import Results, ServerStatus
from protocol.process.role import RoleContext
from protocol.settings import Settings

Values = dict[str, float | None]

# The least time between two "Waiting for ..." lines that differ.
WAITING_LINE_SECONDS = 1.0
# After this share of the budget, the next status brings a row, so that a quick run too has a curve to diagnose.
PROGRESS_FOR_A_ROW = 0.1
# The runtime's own keys in metrics.jsonl, each with its label in learner.log.
_LABELS = {
    "mean_return": "return",
    "best_return": "max return",
    "learning_rate": "lr",
    "updates_per_second": "updates/s",
    "steps_per_second": "env steps/s",
    "weight_lag": "lag",
}
# These would make a line too long, so only metrics.jsonl has them. The same goes for `Vitals`.
_ONLY_RECORDED = ("episode_length", "first_return", "std_return", "explained_variance", "clip_fraction")
_SHOWN_FIRST = ("mean_return", "best_return")


class LearnerLog:
    """Logs progress every `learner.log_seconds`, or what the learner waits for while it makes no updates."""

    def __init__(
        self, run: Settings, role_context: RoleContext, trainer: Trainer, vitals: Vitals, best_return: float | None
    ) -> None:
        self.best_return = best_return  # the highest return of a training episode, over all resumes
        self._role_context = role_context
        self._context = trainer.context
        self._metrics = trainer.metrics
        self._vitals = vitals
        self._remarks = trainer.remarks
        self._said: set[str] = set()
        self._interval = run.learner.log_seconds
        self._offline = run.offline
        self._scores_late = bool(run.actors.short_episodes)  # so the first returns are those of a trained policy
        self._errors: dict[str, int] = {}  # by task: the count that was last logged
        self._server: ServerStatus | None = None  # the newest that it was given
        self._waiting_line = ""
        self._waiting_logged_at = 0.0
        # The start of the period that the next progress line's rates cover.
        self._last_time = time.monotonic()
        self._last_updates = self._context.updates
        self._last_progress = self._context.progress
        self._last_env_steps: int | None = None

    def write_if_due(self, server: ServerStatus | None, last: bool = False) -> None:
        """Log from the replay server's newest status, if any. With `last`, do not wait for the interval to pass."""
        if server is None:
            return
        now = time.monotonic()
        is_fresh, self._server = server is not self._server, server
        if server.results and (self.best_return is None or server.results.best_return > self.best_return):
            self.best_return = server.results.best_return
        if self._last_env_steps is None:
            self._last_env_steps = server.env_steps
        if self._context.updates > self._last_updates:
            has_advanced = self._last_progress + PROGRESS_FOR_A_ROW <= self._context.progress < 1
            if last or (has_advanced and is_fresh) or now > self._last_time + self._interval:
                self._write_progress(server, now)
        elif self._offline:
            return
        elif filling := [table for table in server.tables.values() if table.inserted < table.min_size]:
            counts = ", ".join(f"{table.inserted}/{table.min_size}" for table in filling)
            self._write_waiting(f"Waiting for minimum buffer size ... {counts}", now)
            self._last_time = now
            self._last_env_steps = server.env_steps
        elif now > self._last_time + 2 * self._interval:
            self._write_waiting(f"Waiting for the actors to send more steps ... {server.env_steps} so far", now)

    def _write_waiting(self, line: str, now: float) -> None:
        pause = 6 * self._interval if line == self._waiting_line else WAITING_LINE_SECONDS
        if now > self._waiting_logged_at + pause:
            self._role_context.folder.log(line)
            self._waiting_line = line
            self._waiting_logged_at = now

    def _write_progress(self, server: ServerStatus, now: float) -> None:
        """Write the run's line and row. In a run of many tasks, returns and losses go in one more for each task."""
        context = self._context
        folder = self._role_context.folder
        seconds = now - self._last_time
        position = {"step": context.updates, "env_steps": server.env_steps, "seconds": self._role_context.seconds}

        for remark, holds in self._remarks.items():
            if remark not in self._said and holds:
                self._said.add(remark)
                folder.log(remark)

        values, by_task = _split_by_task(self._metrics.take())
        results = None if by_task else server.results
        values = _with_statistics(values, results)
        if self._scores_late:
            values.pop("first_return", None)
        values |= {
            "mean_return": results.mean_return if results else None,
            "best_return": None if by_task else self.best_return,
            "learning_rate": context.learning_rate,
            "updates_per_second": (context.updates - self._last_updates) / seconds,
            "steps_per_second": (server.env_steps - (self._last_env_steps or 0)) / seconds,
            "weight_lag": _weight_lag(server),
        }
        norms, context.gradient_norms = context.gradient_norms, []
        vitals = self._vitals.measure() | ({"gradient_norm": fmean(norms)} if any(norms) else {})
        folder.record("learner", {**vitals, **values, **position})
        counts = [f"update {context.updates:,}", f"env steps {server.env_steps:,}"]
        folder.log(" | ".join([*counts, *describe_metrics(values)]))

        for task, task_metrics in by_task.items():
            results = server.task_results.get(task)
            values = _with_statistics(task_metrics, results)
            if results:
                values |= {"mean_return": results.mean_return, "best_return": results.best_return}
            folder.record("learner", values | position, task)
            folder.log(" | ".join([f"  {task}", *describe_metrics(values)]))

        self._write_errors(server)
        self._last_time = now
        self._last_updates = context.updates
        self._last_progress = context.progress
        self._last_env_steps = server.env_steps

    def _write_errors(self, server: ServerStatus) -> None:
        by_task: Mapping[str, Results | None] = server.task_results
        for task, results in (by_task or {"": server.results}).items():
            if results and results.errors != self._errors.get(task, 0):
                self._errors[task] = results.errors
                self._role_context.folder.log(
                    f"Warning: {task or 'the environment'} has raised in {results.errors:,} of {results.episodes:,} "
                    f"episodes, which were cut off there. The last error: {results.last_error!a}"
                )


def _weight_lag(server: ServerStatus) -> float | None:
    """The mean number of updates by which the actors' weights trail the learner's, going by everyone's last report."""
    learner_updates = max((report.updates for report in server.reports), default=0)  # no role is ahead of the learner
    lags = [learner_updates - report.updates for report in server.reports if report.role == "actor" and report.pid]
    return fmean(lags) if lags else None


def _with_statistics(metrics: Values, results: Results | None) -> Values:
    """Merge the algorithm's metrics with the episodes' statistics. A name that is already in use gets a prefix."""
    metrics = prefix_collisions(metrics, _LABELS, "algorithm/")
    statistics = results.statistics if results else {}
    episodes: Values = {}
    if results:
        episodes = {
            "episode_length": results.mean_length,
            "first_return": results.first_return,
            "std_return": results.std_return,
        }
    return {**episodes, **metrics, **prefix_collisions(statistics, {*_LABELS, *metrics}, "statistics/")}


def _split_by_task(means: Mapping[str, float]) -> tuple[Values, dict[str, Values]]:
    """Return the metrics that name no task, and those of each task. A run of one task has only the former."""
    by_task: dict[str, Values] = defaultdict(dict)
    for key, mean in means.items():
        task, name = task_and_name(key)
        by_task[task][name] = mean
    return by_task.pop("", {}), by_task


def describe_metrics(values: Mapping[str, float | None]) -> list[str]:
    """Format each known value for a log line, such as `loss 90.4`, with the returns first."""
    names = sorted(values, key=lambda name: name not in _SHOWN_FIRST)
    parts = []
    for name in names:
        if (value := values[name]) is not None and name not in _ONLY_RECORDED:
            parts.append(f"{_LABELS.get(name, name)} {_format_number(value)}")
    return parts


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
