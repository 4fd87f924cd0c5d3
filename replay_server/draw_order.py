"""Puts the shared draws of a group in order again after a restart of the server.

The ranks connect again one by one, and each asks for the draws that it lacks. If the rank that is furthest on were
served first, its later draws would take the items for which the other ranks' earlier ones then wait.
"""

import time
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from protocol.messages import Share

FIRST_DRAW = 1  # a group that asks for a later one first has begun on an earlier server
GATHER_SECONDS = 5.0  # the longest that requests wait for a rank that does not come
MAX_GROUPS = 4096  # that are remembered. One that was forgotten is only gathered again

T = TypeVar("T")


@dataclass
class _Gathering(Generic[T]):
    deadline: float
    ranks: set[int] = field(default_factory=set)  # that have asked
    held: list[tuple[int, T]] = field(default_factory=list)  # each request with its draw
    next_draw: int | None = None  # the first that has not been let through, once every rank has asked


class DrawOrder(Generic[T]):
    """Holds a continuing group's first requests until every rank has asked, and lets them through by their draw."""

    def __init__(self) -> None:
        self._in_order: dict[str, None] = {}  # an ordered set of groups
        self._gathering: dict[str, _Gathering[T]] = {}

    def admit(self, share: Share, request: T) -> list[T]:
        """Take a new request, and return those that may be served now."""
        group = share.group
        if group not in self._gathering:
            if group in self._in_order or share.draw <= FIRST_DRAW:
                self._remember(group)
                return [request]
            self._gathering[group] = _Gathering(time.monotonic() + GATHER_SECONDS)
        gathering = self._gathering[group]
        gathering.ranks.add(share.rank)
        gathering.held.append((share.draw, request))
        gathering.held.sort(key=lambda held: held[0])
        if len(gathering.ranks) < share.world:
            return []
        if gathering.next_draw is None:
            gathering.next_draw = gathering.held[0][0]
        ready = []
        while gathering.held and gathering.held[0][0] <= gathering.next_draw:
            draw, released = gathering.held.pop(0)
            gathering.next_draw = max(gathering.next_draw, draw + 1)
            ready.append(released)
        if not gathering.held:
            self._finish(group)
        return ready

    def overdue(self) -> list[T]:
        """Give up waiting for the groups whose time is up, and return their requests."""
        late = [group for group, gathering in self._gathering.items() if time.monotonic() > gathering.deadline]
        return [request for group in late for request in self._finish(group)]

    def _finish(self, group: str) -> list[T]:
        self._remember(group)
        return [request for _, request in self._gathering.pop(group).held]

    def _remember(self, group: str) -> None:
        self._in_order[group] = None
        if len(self._in_order) > MAX_GROUPS:
            del self._in_order[next(iter(self._in_order))]
