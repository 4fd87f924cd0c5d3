"""Console output: a run's growing log, its progress bar, and the text of `repertory status`."""

import io
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import groupby
from operator import attrgetter
from statistics import fmean

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from protocol.formats.metrics import format_score
from protocol.formats.run_folder import ENDED, RunFolder, RunStatus, Tail
from protocol.messages import Report
from protocol.shards import whole_tables

MAX_ACTOR_LINES = 12  # with more actors, those of each host share a line
MAX_NAMED = 5  # roles that a line names, before it only counts the rest

_ADVICE = {
    "actors": "the learner waits for data: add actors",
    "cores": "the learner waits for data, and the actors' hosts have no idle core: add hosts",
    "batch": "it has no room for all actors to play at once",
    "lag": "the actors and the learner wait for each other: raise algorithm.max_lag",
    "learner": "more actors would not help: use a GPU or more learners",
    "replay": "the server is saturated: send larger batches and chunks",
}
_SERIAL_ADVICE = "the learner waits for data, and --serial steps all roles in turn: resume without it, and add actors"
_RATIO_ADVICE = {
    "actors": ", or raise replay.samples_per_insert",
    "cores": ", or raise replay.samples_per_insert",
    "learner": ", or lower replay.samples_per_insert",
}


def print_anything() -> None:
    """Make stdout escape characters that it cannot encode. In an ASCII locale, a ± would otherwise raise."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


class RunConsole:
    """Prints learner.log from the byte offset `log_start` as it grows, with a progress bar if stdout is a terminal."""

    def __init__(self, folder: RunFolder, log_start: int) -> None:
        self._tail = Tail(folder.learner_log, log_start)
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("starting", total=1.0)
        self._terminal = sys.stdout.isatty()

    def __enter__(self) -> "RunConsole":
        if self._terminal:
            self._bar.start()
        return self

    def show(self, status: RunStatus) -> None:
        # A closed pipe or terminal must not end the run.
        with suppress(OSError):
            for line in self._tail.lines():
                print(line, flush=True)
            if self._terminal:
                self._bar.update(self._task, completed=status.progress, description=headline(status), refresh=True)

    def __exit__(self, *_: object) -> None:
        if self._terminal:
            with suppress(OSError):  # the terminal may have been closed
                self._bar.stop()


def headline(status: RunStatus) -> str:
    """One line with the run's state, elapsed time, counters and scores."""
    parts = [status.state, str(timedelta(seconds=round(status.seconds)))]
    parts += [f"{status.env_steps:,} env steps", f"{status.updates:,} updates"]
    scores = {"return": status.mean_return, "evaluation": status.score}
    parts += [f"{name} {format_score(score)}" for name, score in scores.items() if score is not None]
    return " | ".join(parts)


def has_live_rates(status: RunStatus) -> bool:
    """Whether the rates in `status` are current. They all come through the replay server and the supervisor."""
    return status.state not in ENDED and not {"replay", "supervisor"}.intersection(status.silent)


def diagnosis(status: RunStatus) -> list[str]:
    """Lines that say why the run ended, or what its bottleneck is and what would help."""
    if status.state in ENDED:
        untrained = not status.updates and status.state != "failed"
        return [status.reason, "The run made no update"] if untrained else [status.reason]
    if status.silent:
        if len(status.silent) > MAX_NAMED:
            return [f"{_some(status.silent)} have been silent for up to {max(status.silent.values()):,.0f} s"]
        return [f"{name} has been silent for {seconds:,.0f} s" for name, seconds in status.silent.items()]
    if status.state == "starting":
        return []
    lines = [f"bottleneck: {status.bottleneck} ({_advice(status)})"]
    if status.actors_needed:
        lines.append(f"actors: {len(status.actors)}, and {status.actors_needed} would keep the learner busy")
    if status.actors_auto_max:
        lines.append(
            f"scaling: automatic, now at {status.actors_wanted:,} of at most {status.actors_auto_max:,} actors"
        )
    if status.shards_needed:
        lines.append(f"more replay shards would help: stop, and resume with --set replay.shards={status.shards_needed}")
    return lines


def _advice(status: RunStatus) -> str:
    advice = _SERIAL_ADVICE if status.serial and status.bottleneck == "actors" else _ADVICE[status.bottleneck]
    if status.bottleneck == "batch" and status.actors_at_once < status.actors_most:
        return f"{advice}, and is about to grow"
    if status.bottleneck == "batch":
        return f"{advice}, only for {status.actors_at_once:,}: raise learner.batch_size or learner.max_batch_growth"
    return advice + _RATIO_ADVICE.get(status.bottleneck, "") if status.paced_by_ratio else advice


def _some(names: Iterable[str]) -> str:
    """List the first few names, and count the others."""
    listed = list(names)
    rest = f" and {len(listed) - MAX_NAMED:,} more" if len(listed) > MAX_NAMED else ""
    return ", ".join(listed[:MAX_NAMED]) + rest


def describe_status(status: RunStatus) -> str:
    """The text of `repertory status`: the headline and diagnosis, then a line for each table and role.

    Many actors get one line for each host.
    """
    live = has_live_rates(status)
    lines = [headline(status), *diagnosis(status), *map(str, status.findings)]
    for shard, server in enumerate(status.replay):
        busy = f", busy {server.busy:.0%}" if live else ""
        role = f"replay-{shard}" if shard else "replay"
        lines.append(f"{role:<10} {server.host} pid {server.pid}{busy}")
    for name, table in whole_tables(status.replay).items():
        # A queue drops nothing, so what was on its way when it filled takes it past its capacity.
        fill = f"full, with {table.size:,}" if table.size > table.capacity else f"{table.size:,} of {table.capacity:,}"
        line = f"  {name}: {fill} items in {decimal(table.bytes)}"
        if live:
            line += f", {table.inserts_per_second:,.0f} in and {table.samples_per_second:,.0f} out per second"
        lines.append(line)
    lines += [_describe_role(report, live) for report in (*status.learners, *status.evaluators, *status.services)]
    if len(status.actors) > MAX_ACTOR_LINES:
        lines += [_describe_host(label, actors, live) for label, actors in by_host(status.actors)]
    else:
        lines += [_describe_role(report, live) for report in status.actors]
    lines += _describe_pending(status.pending)
    if mirror := status.mirror:
        age = "has no copy yet" if mirror.age is None else f"is {mirror.age:,.0f} s old"
        lines.append(f"{'mirror':<10} {mirror.url} {age}" + (f": {mirror.problem}" if mirror.problem else ""))
    if status.restarts:
        most_first = sorted(status.restarts.items(), key=lambda item: -item[1])
        lines.append("restarts: " + _some(f"{name} {count}" for name, count in most_first))
    return "\n".join(lines)


def _describe_pending(pending: Mapping[str, str]) -> list[str]:
    """One line for each reason."""
    names = defaultdict(list)
    for name, reason in pending.items():
        names[reason].append(name)
    return [f"{_some(names[reason]):<10} pending: {reason}" for reason in names]


def by_host(actors: Sequence[Report]) -> list[tuple[str, list[Report]]]:
    """The actors of each host, with a label such as "8 actors"."""
    host = attrgetter("host")
    groups = [list(group) for _, group in groupby(sorted(actors, key=host), host)]
    return [(f"{len(group):,} actor{'s' if len(group) > 1 else ''}", group) for group in groups]


def _describe_host(label: str, actors: Sequence[Report], live: bool) -> str:
    line = f"{label:<10} {actors[0].host}"
    versions = [actor.weights_version for actor in actors if actor.pid]  # an outside actor need not report one
    if live:
        line += f", {sum(actor.rate for actor in actors):,.0f} steps/s"
    if live and versions:
        line += f", waiting {fmean(actor.waiting for actor in actors):.0%}"
    if versions:
        line += f", oldest weights {min(versions)}"
    return line


def _describe_role(report: Report, live: bool) -> str:
    line = f"{report.name:<10} {report.host}"
    if report.pid:
        line += f" pid {report.pid}"
    if report.device:
        line += f" on {report.device}"
    if report.threads > 1:
        line += f" with {report.threads} threads"
    if live:
        unit = "updates" if report.role == "learner" else "steps"
        line += f", {report.rate:,.0f} {unit}/s"
    if live and report.pid:
        line += f", waiting {report.waiting:.0%}"
    if report.pid:
        line += f", weights {report.weights_version}"
    return line
