"""What the supervisor asks of whatever runs its roles."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from protocol.role import Role
from protocol.transport.access import Access
from protocol.transport.link import Link


@dataclass(frozen=True)
class RoleSpec:
    """One role's place in a run."""

    name: str  # replay, learner, learner-N, evaluator or actor-N
    threads: int = 1
    gpus: float = 0.0
    memory: int = 0  # bytes
    background: bool = False  # gives way to the learner and the server when cores are short
    awaited: bool = True  # others wait for its start, so it gives way only after that
    roaming: bool = False  # needs no run folder, so that any host will do
    profiled: bool = False
    device: str = "cpu"  # of a roaming role. Its host's GPUs decide whether it asks for `gpus`.


@dataclass(frozen=True)
class Ended:
    name: str
    error: str = ""  # empty if the role finished, or was told to stop
    seconds: float = 0.0  # that it had worked
    # It `died` if its process did, or hung. After refused input or a failed write, another try cannot help.
    how: Literal["raised", "died", "refused", "cannot write"] = "raised"
    host: str = ""
    profile: dict[str, bytes] = field(default_factory=dict)

    @property
    def died(self) -> bool:
        return self.how == "died"


class Backend(Protocol):
    host: str  # this machine's address, as the roles reach it

    def connector(self, access: Access) -> Callable[[], Link]:
        """How roles reach the replay server."""

    def clock(self) -> Callable[[], float]: ...

    def start(self, spec: RoleSpec, make: Callable[[], Role]) -> None: ...

    def stop(self, name: str) -> None:
        """Ask a role to close. `tend` reports when it has."""

    def kill(self, name: str) -> None:
        """End a role's process, whatever it is doing. `tend` says no more of it."""

    def poll(self, seconds: float) -> list[Ended]:
        """Let the roles work for up to that long."""

    def pending(self) -> dict[str, str]:
        """The roles that have no process yet, and why."""

    def close(self) -> None: ...
