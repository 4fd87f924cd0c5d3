"""What the supervisor asks of whatever runs its roles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from protocol.link import Link
from protocol.role import Role


@dataclass(frozen=True)
class Post:
    """One role's place in a run."""

    name: str  # replay, learner, learner-N, evaluator or actor-N
    threads: int = 1
    gpus: float = 0.0
    memory: int = 0  # bytes
    background: bool = False  # gives way to the learner and the server when cores are short


@dataclass(frozen=True)
class Ended:
    name: str
    error: str = ""  # empty if the role finished, or was told to stop
    seconds: float = 0.0  # that it had worked
    died: bool = False  # with its process, as opposed to raising
    refused: bool = False  # over a setting or a file, so that another try cannot help


class Crew(Protocol):
    def connector(self) -> Callable[[], Link]:
        """How roles reach the replay server."""

    def clock(self) -> Callable[[], float]: ...

    def start(self, post: Post, make: Callable[[], Role]) -> None: ...

    def stop(self, name: str) -> None:
        """Ask a role to close. `tend` reports when it has."""

    def dismiss(self, name: str) -> None:
        """End a role's process, whatever it is doing. `tend` says no more of it."""

    def tend(self, seconds: float) -> list[Ended]:
        """Let the roles work for up to that long."""

    def pending(self) -> dict[str, str]:
        """The roles that have no process yet, and why."""

    def close(self) -> None: ...
