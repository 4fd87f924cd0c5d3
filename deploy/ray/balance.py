"""Evens out a run's actors over the hosts of a cluster. Ray spreads new actors, but never moves one."""

from collections.abc import Mapping

from deploy.role_kinds import RoleId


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
