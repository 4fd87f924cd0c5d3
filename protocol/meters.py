"""Rates, and the heartbeat that carries them to `status`."""

import os
import socket
import time
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean

from protocol.messages import Report, ServerStatus, Status, WeightsInfo
from protocol.transport.channel import Channel, Ticket
from protocol.transport.wire import Message


def mean_statistics(episodes: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each name's mean, over the episodes that have it."""
    values: dict[str, list[float]] = {}
    for statistics in episodes:
        for name, value in statistics.items():
            values.setdefault(name, []).append(value)
    return {name: fmean(own) for name, own in values.items()}


class Rate:
    """How fast a total has grown over the last few seconds."""

    def __init__(self, total: float = 0.0, seconds: float = 5.0) -> None:
        self._seconds = seconds
        self._marks = deque([(time.monotonic(), total)])

    def measure(self, total: float) -> float:
        now = time.monotonic()
        if now - self._marks[-1][0] > self._seconds / 10:
            self._marks.append((now, total))
        while len(self._marks) > 2 and now - self._marks[1][0] > self._seconds:
            self._marks.popleft()
        then, before = self._marks[0]
        return (total - before) / max(now - then, 1e-3)


class Heartbeat:
    """Sends a role's report to the replay server twice a second."""

    def __init__(self, channel: Channel, report: Report, brief: bool = True) -> None:
        self.work = 0  # steps or updates done
        self.waited = 0.0  # seconds
        self.server: ServerStatus | None = None
        self.report = report
        report.host, report.pid = socket.gethostname(), os.getpid()
        self._channel, self._brief = channel, brief
        self._rate, self._waiting = Rate(), Rate()
        self._due = 0.0
        self._ticket: Ticket | None = None

    def beat(self, weights: WeightsInfo) -> None:
        now = time.monotonic()
        if now < self._due or (self._ticket and self._ticket.reply is None):
            return
        self._due = now + 0.5
        self.report.weights_version, self.report.updates = weights.version, weights.updates
        self.report.rate = self._rate.measure(self.work)
        self.report.waiting = min(1.0, self._waiting.measure(self.waited))
        self._ticket = self._channel.send(Status(self.report, self._brief), on_reply=self._on_status)

    def _on_status(self, reply: Message) -> None:
        self.server = reply.body(ServerStatus)
