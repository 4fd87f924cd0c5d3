"""Health reports and stop requests, between the supervisor and roles that keep their process's main thread busy.

Ray runs an actor's methods on the main thread only if the actor takes one call at a time, so a worker cannot be called
while its role runs. Instead a second thread of the worker calls the `HealthBoard`, and so does the supervisor.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

HEALTH_CHECK_SECONDS = 0.5
MAX_REPORTS_PER_SECOND = 100  # over all roles
MAX_UNCOLLECTED = 20_000  # reports that are kept for a supervisor that stands still


class HealthReport(NamedTuple):
    """What a worker says of its role."""

    progress: int  # changes whenever the role has made a step, or built a part
    building: bool
    printed: bytes  # output since the last report, if the run folder is on another host


def report_interval(roles: int) -> float:
    """Seconds between two health reports of one role, in a run of this many."""
    return max(HEALTH_CHECK_SECONDS, roles / MAX_REPORTS_PER_SECOND)


class HealthBoard:
    """The Ray actor at which workers leave reports and find stop requests. It loses nothing lasting in a restart.

    A `ticket` is the number that the supervisor gave to one start of one role.
    """

    def __init__(self) -> None:
        self._reports: deque[tuple[int, HealthReport]] = deque(maxlen=MAX_UNCOLLECTED)
        self._stop_requests: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def report(self, ticket: int, report: HealthReport) -> bool:
        """Leave a report, and wait until the next is due or a stop is requested. Returns whether to stop."""
        self._reports.append((ticket, report))
        request = self._stop_requests[ticket]
        interval = report_interval(len(self._stop_requests))
        with suppress(TimeoutError):
            await asyncio.wait_for(request.wait(), interval)
        return request.is_set()

    async def stop(self, ticket: int) -> None:
        self._stop_requests[ticket].set()

    async def collect(self, stopping: Mapping[int, bool]) -> list[tuple[int, HealthReport]]:
        """Take the reports since the last call. `stopping` says, for each live ticket, whether it is to stop."""
        for ticket in self._stop_requests.keys() - stopping.keys():
            del self._stop_requests[ticket]
        for ticket, stop in stopping.items():
            if stop:
                self._stop_requests[ticket].set()
        reports = list(self._reports)
        self._reports.clear()
        return reports
