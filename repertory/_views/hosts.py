"""Sums up actors by host, for runs with too many to give each a line."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from protocol.messages import Report

MAX_ACTOR_LINES = 12


class HostActors(NamedTuple):
    """The actors of one host."""

    host: str
    reports: list[Report]

    @property
    def label(self) -> str:
        return f"{len(self.reports):,} actor{'s' if len(self.reports) > 1 else ''}"

    @property
    def rate(self) -> float:
        return sum(report.rate for report in self.reports)

    @property
    def waiting(self) -> float:
        return fmean(report.waiting for report in self.reports)

    @property
    def stalest(self) -> Report | None:
        """The actor with the oldest weights. None if all are outside actors that do not say which they have."""
        return min((one for one in self.reports if one.pid), key=lambda one: one.weights_version, default=None)


def by_host(actors: Sequence[Report]) -> list[HostActors]:
    reports = defaultdict(list)
    for report in actors:
        reports[report.host].append(report)
    return [HostActors(host, reports[host]) for host in sorted(reports)]
