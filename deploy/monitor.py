"""The supervisor's view of a run: status.json, and metrics.jsonl mirrored to TensorBoard."""

import math
import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from statistics import fmean
from typing import Literal

import msgspec
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from protocol.formats.metrics import decode_metrics, evaluation_score
from protocol.formats.run_folder import SILENT_SECONDS, RunFolder, RunStatus, Tail
from protocol.messages import UNLIMITED, Report, ServerStatus, Status
from protocol.transport.channel import Channel, Ticket
from protocol.transport.link import Link
from protocol.transport.wire import Message
from replay_server.client_stats import REPORT_SECONDS

Bottleneck = Literal["actors", "replay", "learner"]


def bottleneck(busy: float, learners: list[Report], actors: list[Report]) -> Bottleneck:
    """Whoever the others wait for. `busy` is the share of its time that the server works."""
    if not learners:
        return "learner"
    learner_waits = fmean(report.waiting for report in learners)
    actors_wait = fmean(report.waiting for report in actors) if actors else 0.0
    if learner_waits > 0.1 and (busy > 0.8 or (min(learner_waits, actors_wait) > 0.5 and busy > 0.3)):
        return "replay"
    return "actors" if learner_waits > max(actors_wait, 0.1) else "learner"


def actors_needed(learners: list[Report], actors: list[Report]) -> int | None:
    """The steps a second that the learner could take, over those that an actor could give, if neither ever waited.

    Where a ratio or a queue ties the two rates together, their common rate cancels out.
    """
    if not (learners and actors and learners[0].rate > 0):
        return None
    learner_works = max(0.001, 1 - fmean(report.waiting for report in learners))
    return max(1, math.ceil(sum(1 - report.waiting for report in actors) / learner_works))


def advice(busy: float, learners: list[Report], actors: list[Report]) -> tuple[Bottleneck, int | None]:
    """The bottleneck, and a number of actors that agrees with it: more than now only if actors are the bottleneck."""
    slowest, needed = bottleneck(busy, learners, actors), actors_needed(learners, actors)
    if needed is None:
        return slowest, None
    return slowest, max(needed, len(actors) + 1) if slowest == "actors" else min(needed, len(actors))


class Silence:
    """Tracks how long ago each role last reported. The server drops the report of one that has gone silent."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Report, float]] = {}  # each role's newest report, and when it was first seen

    def forget(self, name: str) -> None:
        """For a role that has started again, whose new process has not reported yet."""
        self._last.pop(name, None)

    def measure(self, reports: Mapping[str, Report], running: Collection[str], now: float) -> dict[str, float]:
        """Seconds of silence for each running role that has reported before and is missing from `reports`."""
        self._last = {name: last for name, last in self._last.items() if name in running}
        for name, report in reports.items():
            previous, heard = self._last.get(name, (None, now))
            # An idle role may repeat its report, and a report that is still listed cannot be older than this.
            self._last[name] = (report, max(heard, now - REPORT_SECONDS) if report == previous else now)
        ages = {name: now - heard for name, (_, heard) in self._last.items() if name not in reports}
        return {name: age for name, age in ages.items() if age > REPORT_SECONDS}


class Monitor:
    def __init__(self, folder: RunFolder, status: RunStatus, origin: float, connect: Callable[[], Link]) -> None:
        self._status, self._origin = status, origin
        self._channel = Channel(connect())
        self._asked: Ticket | None = None
        self._answered_at: float | None = None
        self._running: Collection[str] = ()
        self._silence = Silence()
        self._restarts = dict(status.restarts)
        self._metrics = Tail(folder.metrics)
        events = folder.path / "tensorboard" / f"events.out.tfevents.{status.launch:06}.{os.getpid()}"
        events.parent.mkdir(exist_ok=True)
        self._events = RecordWriter(events.open("wb"))
        self._events.write(Event(wall_time=origin, file_version="brain.Event:2").SerializeToString())

    def update(self, running: Collection[str], wait: float = 0.0) -> None:
        """With `wait`, from a fresh answer of the server if it gives one in time."""
        self._running = running
        if wait or self._asked is None or self._asked.reply is not None:
            self._asked = self._channel.send(Status(), on_reply=self._on_status)
        self._channel.poll()
        if wait:
            with suppress(TimeoutError):
                self._channel.wait(self._asked.answered, wait)
        if self._answered_at and self._asked.reply is None:
            age = time.monotonic() - self._answered_at
            if age > SILENT_SECONDS:
                self._status.silent = {"replay": age}
        self.mirror_metrics()

    def _on_status(self, reply: Message) -> None:
        server, status = reply.body(ServerStatus), self._status
        # By name, so that a restarted role's report replaces that of its last life.
        own = {report.name: report for report in server.reports if report.name in self._running}
        self._answered_at = time.monotonic()
        for name, count in status.restarts.items():
            if count != self._restarts.get(name):
                self._silence.forget(name)
        self._restarts = dict(status.restarts)
        status.silent = self._silence.measure(own, self._running, self._answered_at)
        if "learner" in self._running:  # an ended run keeps the roles that it last had
            live = sorted(own.values(), key=lambda report: report.slot)
            live += sorted((one for one in server.reports if one.outside), key=lambda one: (one.host, one.pid))
            status.learners, status.actors, status.evaluators, status.services = (
                [report for report in live if report.role == role and (role == "actor" or not report.outside)]
                for role in ("learner", "actor", "evaluator", "act")
            )
            status.bottleneck, needed = advice(server.busy, status.learners, status.actors)
            tied = any(table.credit < UNLIMITED for table in server.tables.values())
            status.actors_needed = needed if tied else None
        if status.learners and "learner" in self._running:
            status.updates = status.learners[0].updates
            gated = all(table.inserted < table.min_size for table in server.tables.values())
            status.state = "waiting" if gated else "training"
        status.env_steps = server.env_steps
        if server.task_results:
            status.mean_return = fmean(results.mean_return for results in server.task_results.values())
        elif server.results:
            status.mean_return = server.results.mean_return
        status.replay = [msgspec.structs.replace(server, reports=[])]

    def mirror_metrics(self) -> None:
        for values in decode_metrics(self._metrics.lines()):
            _, kind, step, seconds = (values.pop(key) for key in ("format", "kind", "step", "seconds"))
            if task := values.pop("task", ""):
                kind = f"{kind}/{task}"
            elif kind == "evaluation":
                self._status.score = evaluation_score(values)
            scalars = [
                Summary.Value(tag=f"{kind}/{name}", simple_value=value)
                for name, value in values.items()
                if isinstance(value, int | float)
            ]
            event = Event(wall_time=self._origin + seconds, step=step, summary=Summary(value=scalars))
            self._events.write(event.SerializeToString())
        self._events.flush()

    def close(self) -> None:
        self.mirror_metrics()
        self._events.close()
        self._channel.close()
