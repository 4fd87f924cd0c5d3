"""The supervisor's view of a run: status.json, and metrics.jsonl mirrored to TensorBoard."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing, suppress
from statistics import fmean

import msgspec

from deploy.role_kinds import FIRST_LEARNER, REPLAY, RoleId
from deploy.tensorboard_log import Scalars, tensorboard_writer
from protocol.formats.metrics import decode_metrics, evaluation_score
from protocol.formats.run_folder import SILENT_SECONDS, Bottleneck, RunFolder, RunStatus, Tail
from protocol.messages import UNLIMITED, Report, Resize, ServerStatus, Status
from protocol.shards import MAX_SHARDS
from protocol.transport.channel import Channel, Ticket
from protocol.transport.link import Link
from protocol.transport.wire import Message
from replay_server.client_stats import REPORT_SECONDS

# Fractions of its time that a replay shard works.
SATURATED = 0.8
COMFORTABLE = 0.6
FULL_HOST = 0.85  # the fraction of a host's cores that are busy, above which more actors there gain nothing
NOTABLE_WAIT = 0.25  # of a role's time


def bottleneck(busy: float, learners: list[Report], actors: list[Report]) -> Bottleneck:
    """Name the part of the run that the others wait for. `busy` is the fraction of its time that the server works."""
    if not learners:
        return "learner"
    learner_waits = fmean(report.waiting for report in learners)
    actors_wait = fmean(report.waiting for report in actors) if actors else 0.0
    both_sides_wait = min(learner_waits, actors_wait) > 0.5
    server_is_slow = busy > SATURATED or (both_sides_wait and busy > 0.3)
    if learner_waits > 0.1 and server_is_slow:
        return "replay"
    return "actors" if learner_waits > max(actors_wait, 0.1) else "learner"


def cause_of_waiting(status: RunStatus) -> Bottleneck | None:
    """Why the learner waits for data, if that is not simply a lack of actors."""
    actors = [report for report in status.actors if not report.outside]
    if status.serial or not (actors and status.learners) or status.bottleneck == "replay":
        return None
    learner_waits = fmean(report.waiting for report in status.learners)
    if status.bottleneck == "learner" and learner_waits < NOTABLE_WAIT:
        return None
    if all(report.host_busy > FULL_HOST for report in actors):
        return "cores"
    if not status.actors_at_once or learner_waits < NOTABLE_WAIT:
        return None
    actors_wait = fmean(report.waiting for report in actors)
    if len(actors) > status.actors_at_once and actors_wait > 0.1:
        return "batch"
    return "lag" if actors_wait > NOTABLE_WAIT else None


def actors_needed(learners: list[Report], actors: list[Report]) -> int | None:
    """Estimate how many actors would keep the learner busy. None until both have reported work.

    That is the steps a second that the learner could consume, over those that one actor could produce, if neither ever
    waited. A rate limiter makes their actual rates equal, so only the fractions of their time that they work remain.
    """
    if not (learners and actors and learners[0].rate > 0):
        return None
    learner_works = max(0.001, 1 - fmean(report.waiting for report in learners))
    return max(1, math.ceil(sum(1 - report.waiting for report in actors) / learner_works))


def advice(busy: float, learners: list[Report], actors: list[Report]) -> tuple[Bottleneck, int | None]:
    """Return the bottleneck and a number of actors to advise: an increase only if actors are the bottleneck."""
    slowest = bottleneck(busy, learners, actors)
    needed = actors_needed(learners, actors)
    if needed is None:
        return slowest, None
    if slowest == "actors":
        return slowest, max(needed, len(actors) + 1)
    return slowest, min(needed, len(actors))


def why_no_faster(status: RunStatus, actors: int) -> str:
    """A sentence on why this many actors would not all add to the run's speed, or "" if nothing says so."""
    if actors <= status.actors_wanted:
        return ""
    if status.serial:
        return "More actors will not help: a --serial run steps them in turn"
    if 0 < status.actors_most < actors:
        return (
            f"Only {status.actors_most:,} can play at once: for more, resume with a larger learner.batch_size or "
            "learner.max_batch_growth"
        )
    if status.state != "training" or not status.actors:
        return ""
    if status.bottleneck == "cores":
        return "More actors will not help until there are more hosts: all cores are busy"
    if status.bottleneck in ("learner", "replay") and status.actors_needed:
        return (
            f"More actors will not help: the bottleneck is the {status.bottleneck}. `repertory status` says what would"
        )
    if status.bottleneck == "actors" and status.actors_needed and actors > 2 * status.actors_needed:
        return f"About {status.actors_needed:,} would keep the learner busy, and more will not help"
    return ""


def shards_needed(busy: Collection[float]) -> int | None:
    """Estimate how many replay shards would carry the load, from the fraction of its time that each works.

    None unless more would help. They would not if only the first is saturated, by work that stays with it.
    """
    if max(busy) <= SATURATED or fmean(busy) <= COMFORTABLE or len(busy) >= MAX_SHARDS:
        return None
    return min(MAX_SHARDS, math.ceil(sum(busy) / COMFORTABLE))


class Silence:
    """Tracks how long ago each role last reported. The server drops the report of one that has gone silent."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Report, float]] = {}  # each role's newest report, and when it was first seen

    def forget(self, name: str) -> None:
        """Drop the record of a restarted role, so that its new process does not count as silent."""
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
    """Keeps `status` up to date from the replay server's answers, and copies new metrics to TensorBoard.

    `origin` is the Unix time of the run's second 0. `divisible` says whether it has a table that shards could divide.
    """

    def __init__(
        self, folder: RunFolder, status: RunStatus, origin: float, connect: Callable[[], Link], divisible: bool = False
    ) -> None:
        self._divisible = divisible
        self._status = status
        self._request: Ticket | None = None  # the newest STATUS request
        self._resize: Ticket | None = None  # and the newest RESIZE
        self._answered_at: float | None = None
        self._running: set[str] = set()  # by name, as in the roles' reports
        self._silence = Silence()
        self._restarts = dict(status.restarts)
        self._metrics = Tail(folder.metrics)
        self._cleanup = ExitStack()
        self._channel = self._cleanup.enter_context(closing(Channel(connect())))
        self._tensorboard = self._cleanup.enter_context(tensorboard_writer(folder.path / "tensorboard"))
        self._scalars = Scalars(self._tensorboard, origin)

    def update(self, running: Collection[RoleId], wait: float = 0.0) -> None:
        """Take in the server's newest answer. With `wait`, ask again, and wait up to that many seconds for it."""
        self._running = {role.name for role in running}
        if wait or self._request is None or self._request.reply is not None:
            self._request = self._channel.send(Status(), on_reply=self._on_status)
        self._channel.poll()
        if wait:
            with suppress(TimeoutError):
                self._channel.wait(self._request.answered, wait)
        if self._answered_at and self._request.reply is None:
            age = time.monotonic() - self._answered_at
            if age > SILENT_SECONDS:
                self._status.silent = {REPLAY.name: age}
        self.mirror_metrics()

    def send_sizes(self, request: Resize) -> None:
        """Tell the server, unless it has yet to answer the last time. It forgets them when it restarts."""
        if self._resize is None or self._resize.reply is not None:
            self._resize = self._channel.send(request)

    def _on_status(self, reply: Message) -> None:
        server = reply.body(ServerStatus)
        status = self._status
        # By name, so that a restarted role's report replaces that of its previous incarnation.
        own = {report.name: report for report in server.reports if report.name in self._running}
        self._answered_at = time.monotonic()
        for name, count in status.restarts.items():
            if count != self._restarts.get(name):
                self._silence.forget(name)
        self._restarts = dict(status.restarts)
        status.silent = self._silence.measure(own, self._running, self._answered_at)
        if FIRST_LEARNER.name in self._running:  # an ended run keeps the roles that it last had
            self._update_roles(server, own.values())
        status.env_steps = server.env_steps
        if server.task_results:
            status.mean_return = fmean(results.mean_return for results in server.task_results.values())
        elif server.results:
            status.mean_return = server.results.mean_return
        status.replay = server.shards or [msgspec.structs.replace(server, reports=[])]
        status.shards_needed = shards_needed([shard.busy for shard in status.replay]) if self._divisible else None

    def _update_roles(self, server: ServerStatus, own_reports: Collection[Report]) -> None:
        """List the run's own roles and its outside actors, and work out the bottleneck and the run's state."""
        status = self._status
        own = sorted(own_reports, key=lambda report: report.slot)
        outside = sorted((one for one in server.reports if one.outside), key=lambda one: (one.host, one.pid))
        inside = [report for report in own if not report.outside]
        status.actors = [report for report in own + outside if report.role == "actor"]
        status.learners = [report for report in inside if report.role == "learner"]
        status.evaluators = [report for report in inside if report.role == "evaluator"]
        status.services = [report for report in inside if report.role == "act"]
        status.bottleneck, needed = advice(server.busy, status.learners, status.actors)
        cause = cause_of_waiting(status)
        status.bottleneck = cause or status.bottleneck
        rate_limited = any(table.credit < UNLIMITED for table in server.tables.values())
        status.actors_needed = needed if rate_limited and not (cause or status.serial) else None
        if status.learners:
            status.updates = status.learners[0].updates
            below_min_size = all(table.inserted < table.min_size for table in server.tables.values())
            status.state = "waiting" if below_min_size else "training"

    def mirror_metrics(self) -> None:
        """Copy the new rows of metrics.jsonl to TensorBoard, and note the newest evaluation's score."""
        for row in decode_metrics(self._metrics.lines()):
            if row["kind"] == "evaluation" and not row.get("task"):
                self._status.score = evaluation_score(row)
            self._scalars.add(row)
        self._tensorboard.flush()

    def close(self) -> None:
        with self._cleanup:
            self.mirror_metrics()
            self._scalars.place_matches(self._status.env_steps)
