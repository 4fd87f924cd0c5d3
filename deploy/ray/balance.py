"""Evens out a run's actors over the hosts of a cluster. Ray spreads new actors, but never moves one."""

from collections.abc import Mapping

from deploy.role_kinds import RoleId

# A host on which no moved actor has got a process for this long counts as full: other jobs may be using it.
MOVE_SECONDS = 60.0
FULL_SECONDS = 600.0  # until such a host is tried again


class Crowding:
    """Finds the hosts that fit fewer actors than their resources suggest. All times are of one monotonic clock."""

    def __init__(self) -> None:
        self._arrived_at: dict[str, float] = {}
        self._full: dict[str, tuple[int, float]] = {}  # how many actors a host fits, and until when that holds

    def record_arrival(self, host: str, now: float) -> None:
        self._arrived_at[host] = now

    def overdue(self, host: str, moved_at: float, now: float) -> bool:
        """Whether to give up a move. Ray starts only a few processes at once, so one may be waiting its turn."""
        return now > max(moved_at, self._arrived_at.get(host, moved_at)) + MOVE_SECONDS

    def record_full(self, host: str, actors: int, now: float) -> None:
        self._full[host] = (actors, now + FULL_SECONDS)

    def limit(self, room: Mapping[str, int], now: float) -> dict[str, int]:
        """Return `room`, the actors that each host should fit, corrected for those that were found full."""
        found = {host: actors for host, (actors, until) in self._full.items() if now < until}
        return {host: found.get(host, actors) for host, actors in room.items()}


def moves(host_of: Mapping[RoleId, str], room: Mapping[str, int]) -> dict[RoleId, str]:
    """Return the fewest actors, each with a new host, whose move leaves no host with room two actors below another.

    `room` is the number of actors that each host fits in all.
    """
    actors_on: dict[str, list[RoleId]] = {host: [] for host in room}
    for actor, host in host_of.items():
        if host in room:
            actors_on[host].append(actor)
    moved = {}
    while with_room := [host for host in room if len(actors_on[host]) < room[host]]:
        emptiest = min(with_room, key=lambda host: len(actors_on[host]))
        fullest = max(actors_on.values(), key=len)
        if len(fullest) < len(actors_on[emptiest]) + 2:
            break
        actor = fullest.pop()
        actors_on[emptiest].append(actor)
        moved[actor] = emptiest
    return moved
