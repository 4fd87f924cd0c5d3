"""All roles in turn, in this process. Nothing that they learn from depends on the time."""

import time
from collections.abc import Callable

import torch

from deploy.backend import Ended, RoleSpec
from deploy.profiling import Profiled
from protocol.role import Role
from protocol.transport.access import LOOPBACK, Access
from protocol.transport.link import DirectLink, Link
from replay_server.server import ReplayServer

# The server's socket is for outsiders, and polling it on every turn would slow the run.
SOCKET_EVERY = 8


class SerialBackend:
    """A role's exception reaches the caller as it is, for a debugger to catch."""

    host = LOOPBACK

    def __init__(self) -> None:
        self._roles: dict[str, Profiled] = {}
        self._ended: list[Ended] = []
        self._turns = 0
        self._threads: dict[str, int] = {}
        self._callers_threads = torch.get_num_threads()

    def connector(self, access: Access) -> Callable[[], Link]:
        return self._connect

    def _connect(self) -> Link:
        server = self._roles["replay"].role
        assert isinstance(server, ReplayServer)
        return DirectLink(server.handle)

    def clock(self) -> Callable[[], float]:
        return lambda: self._turns

    def start(self, spec: RoleSpec, make: Callable[[], Role]) -> None:
        self._roles[spec.name], self._threads[spec.name] = Profiled(make(), spec.profiled), spec.threads

    def stop(self, name: str) -> None:
        if role := self._roles.pop(name, None):
            self._ended.append(Ended(name, profile=role.close()))

    def kill(self, name: str) -> None:
        self._roles.pop(name, None)

    def poll(self, seconds: float) -> list[Ended]:
        deadline = time.monotonic() + seconds
        while not self._ended and time.monotonic() < deadline:
            self._turns += 1
            for name, role in list(self._roles.items()):
                if name == "replay" and self._turns % SOCKET_EVERY:
                    continue
                if torch.get_num_threads() != self._threads[name]:
                    torch.set_num_threads(self._threads[name])
                if not role.step(0.0):
                    self.stop(name)
        ended, self._ended = self._ended, []
        return ended

    def pending(self) -> dict[str, str]:
        return {}

    def close(self) -> None:
        # Only after an exception is a role left. The server holds a port and a lock.
        self.stop("replay")
        self._roles.clear()
        torch.set_num_threads(self._callers_threads)
