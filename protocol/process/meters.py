"""Rates and means for monitoring, and the heartbeat that carries a role's report to `status`."""

import os
import socket
import sys
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from statistics import fmean

import psutil

from protocol.messages import Report, ServerStatus, Status, WeightsInfo
from protocol.transport.channel import Channel, Ticket
from protocol.transport.wire import Message


def mean_statistics(episodes: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each named statistic, over the episodes that have it."""
    values: dict[str, list[float]] = {}
    for statistics in episodes:
        for name, value in statistics.items():
            values.setdefault(name, []).append(value)
    return {name: fmean(own) for name, own in values.items()}


HEARTBEAT_SECONDS = 0.5


def _own_cores() -> Collection[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(_own_cores())


def idle_seconds() -> float:
    """The time for which those cores have been idle since the machine started, added up."""
    own = _own_cores()
    return sum(times.idle for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in own)


class Rate:
    """Measures how fast a running total grows, over about the last `seconds`."""

    def __init__(self, total: float = 0.0, seconds: float = 5.0) -> None:
        self._seconds = seconds
        self._readings = deque([(time.monotonic(), total)])

    def measure(self, total: float) -> float:
        """Take the total's current value, and return its growth per second."""
        now = time.monotonic()
        if now - self._readings[-1][0] > self._seconds / 10:
            self._readings.append((now, total))
        while len(self._readings) > 2 and now - self._readings[1][0] > self._seconds:
            self._readings.popleft()
        then, before = self._readings[0]
        return (total - before) / max(now - then, 1e-3)


class Heartbeat:
    """Sends a role's report to the replay server twice a second. The role adds to `work` and `waited`."""

    def __init__(self, channel: Channel, report: Report, brief: bool = True) -> None:
        self.work = 0  # steps or updates done
        self.waited = 0.0  # seconds
        self.server: ServerStatus | None = None  # the reply to the latest report
        self.report = report
        report.host = socket.gethostname()
        report.pid = os.getpid()
        self._channel = channel
        self._brief = brief
        self._rate = Rate()
        self._waiting = Rate()
        self._idle = Rate(idle_seconds())
        self._due = 0.0
        self._ticket: Ticket | None = None

    def beat(self, weights: WeightsInfo) -> None:
        """Send a report if one is due and the last was answered. `weights` are those that the role holds."""
        now = time.monotonic()
        if now < self._due or (self._ticket and self._ticket.reply is None):
            return
        self._due = now + HEARTBEAT_SECONDS
        self.report.weights_version = weights.version
        self.report.updates = weights.updates
        self.report.rate = self._rate.measure(self.work)
        self.report.waiting = min(1.0, self._waiting.measure(self.waited))
        self.report.host_busy = max(0.0, 1 - self._idle.measure(idle_seconds()) / usable_cores())
        self._ticket = self._channel.send(Status(self.report, self._brief), on_reply=self._on_status)

    def _on_status(self, reply: Message) -> None:
        self.server = reply.body(ServerStatus)
