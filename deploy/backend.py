"""The interface between the supervisor and a backend, which runs the roles: on Ray, or in turn in one process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from deploy.role_kinds import RoleId
from protocol.process.role import Role
from protocol.transport.access import Access
from protocol.transport.link import Link


@dataclass(frozen=True)
class RoleSpec:
    """The resources and the scheduling that one role needs."""

    role: RoleId
    threads: int = 1
    gpus: float = 0.0
    memory: int = 0  # bytes
    low_priority: bool = False  # runs at a higher niceness, so the learner and the server get the CPU first
    awaited: bool = True  # other roles wait for it to start, so its priority drops only once it is built
    any_host: bool = False  # needs no run folder, so it may run on any host of a cluster
    profiled: bool = False
    device: str = "cpu"  # with `any_host`: this and the hosts' GPUs decide whether `gpus` is requested
    host: str = ""  # one of `Backend.actor_hosts`, if the role must run there
    # Roles of this kind that start together. The first has the run folder, and the others may be on other hosts. If one
    # is, each `make` gets the keyword `meeting`: a `Meeting` on the first one's host.
    group_size: int = 1
    # If set, the role's own process applies this `patience`, so that an environment that hangs or is out of reach costs
    # an episode, and not all that the process holds. The backend steps in only after twice as long.
    patience: float | None = None


@dataclass(frozen=True)
class Ended:
    """A backend's report that a role has finished, stopped or failed."""

    role: RoleId
    error: str = ""  # empty if the role finished, or was told to stop
    seconds: float = 0.0  # how long it had worked
    # "died": its process ended or hung. "refused" (bad input) and "cannot write" are not cured by a restart.
    how: Literal["raised", "died", "refused", "cannot write"] = "raised"
    host: str = ""
    profile: dict[str, bytes] = field(default_factory=dict)  # file contents by suffix, with `--profile`
    played: bool = True  # False if it raised before a copy of its environment had made a step

    @property
    def died(self) -> bool:
        return self.how == "died"


class Backend(Protocol):
    """Runs roles and reports when they end. Whether to restart one is the `RoleManager`'s decision."""

    host: str  # this machine's address, as the roles reach it

    def connector(self, access: Access, for_actors: bool = False) -> Callable[[], Link]:
        """Return the function with which a role opens a link to replay. A cluster's actors use their host's relay."""

    def clock(self) -> Callable[[], float]:
        """Return the clock by which roles pace themselves."""

    def start(self, spec: RoleSpec, make: Callable[[], Role], seed: np.random.SeedSequence) -> None:
        """Build a role with `make`, on the main thread of the process that will run it, and step it until it ends.

        `seed` is for the global generators of `random` and `np.random`.
        """

    def stop(self, role: RoleId) -> None:
        """Ask a role to close. `poll` reports when it has."""

    def kill(self, role: RoleId) -> None:
        """End a role's process, whatever it is doing. `poll` does not report that."""

    def poll(self, seconds: float) -> list[Ended]:
        """Let the roles work for up to `seconds`, and return those that have ended."""

    def pending(self) -> dict[RoleId, str]:
        """Return the roles that have no process yet, each with the reason."""

    def actor_hosts(self) -> list[str]:
        """Return the ids of a cluster's live hosts that take actors. Outside a cluster there are none."""

    def room(self, spec: RoleSpec) -> int:
        """Return how many actors like this one the hosts fit in all, by their memory and GPUs."""

    def cores(self) -> int:
        """Return how many cores the hosts that take actors have in all."""

    def rebalance(self) -> list[RoleId]:
        """Return actors that are to stop, because their next start is on a host that has less than its share."""

    def close(self) -> None: ...
