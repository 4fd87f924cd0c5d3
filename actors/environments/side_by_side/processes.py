"""Starts a process for each copy of an environment, sends them calls, and collects the results as they arrive."""

import selectors
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol

import numpy as np

from actors.environments.ids import pack_given
from actors.environments.side_by_side.host import Plan, Raised
from protocol.errors import RunError
from protocol.process.lifecycle import BUILDING_PATIENCE_FACTOR, building, close_with_role
from protocol.settings import Settings

# Not `multiprocessing`'s own start: a fork would copy the role's threads and sockets, and the other methods would run
# the user's script again in each process.
_START = (
    "import sys; descriptor = int(sys.argv[1]); sys.path[:] = sys.argv[2:]; del sys.argv[1:];"
    "from actors.environments.side_by_side.host import main; main(descriptor)"
)
_POLL_SECONDS = 1.0


class Calls(Protocol):
    """Some copies in processes of their own. A copy takes one call at a time."""

    count: int

    def send(self, index: int, call: Callable[..., Any], *arguments: Any) -> None:
        """Begin `call(copy, *arguments)` in a copy's process."""

    def receive(self) -> dict[int, Any]:
        """The results that have arrived, by the copies' indices. A call's error is raised here."""

    def attribute(self, name: str) -> Any:
        """An attribute that all copies have in common. No call may be under way."""

    def close(self) -> None: ...


class Processes:
    """`count` copies that `build` makes. With `together`, `receive` waits for them all, so that timing decides nothing.

    Calls and results are pickled, over sockets without an address that only this process and its children hold.
    """

    def __init__(self, run: Settings, build: Callable[[], Any], count: int, together: bool) -> None:
        self.count = count
        self.busy: dict[int, float] = {}  # when each call that is under way began, oldest first
        self.received = 0  # the number of results in the latest `receive`
        self._name = run.env.name
        self._together = together
        # A copy's process applies `patience` itself. This limit is for a call that it cannot interrupt.
        self._limit = (BUILDING_PATIENCE_FACTOR + 1) * run.patience
        self._selector = selectors.DefaultSelector()
        self._sockets: list[Connection] = []
        self._parent: subprocess.Popen[bytes] | None = None
        close_with_role(self)
        try:
            with building():
                self._start(build, run.patience)
                self._receive_all()
        except BaseException:
            self.close()
            raise

    def _start(self, build: Callable[[], Any], patience: float) -> None:
        given = pack_given()
        ours, theirs = zip(*(Pipe() for _ in range(self.count + 1)), strict=True)
        self._sockets = list(ours)  # the last leads to the copies' parent
        descriptors = [socket.fileno() for socket in theirs]
        command = [sys.executable, "-c", _START, str(descriptors[-1]), *sys.path]
        # In its own session, Ctrl-C reaches only the role, which then closes the copies in good order.
        self._parent = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True)
        for socket in theirs:
            socket.close()
        seed = np.random.SeedSequence(np.random.randint(2**31, size=4).tolist())
        ours[-1].send(Plan(self._name, given, build, patience, descriptors[:-1], seed))
        for index in range(self.count):
            self._selector.register(ours[index], selectors.EVENT_READ, index)
            self.busy[index] = time.monotonic()

    def fileno(self) -> int:
        """A file descriptor that is readable while a result waits."""
        return self._selector.fileno()

    def send(self, index: int, call: Callable[..., Any], *arguments: Any) -> None:
        try:
            self._sockets[index].send((call, arguments))
        except ConnectionError:
            raise self._died(index) from None
        self.busy[index] = time.monotonic()

    def receive(self, wait: float = 0.0) -> dict[int, Any]:
        """The results that have arrived, or the first to come within `wait` seconds."""
        results = self._receive_all() if self._together else self._receive(wait)
        self.received = len(results)
        return dict(sorted(results.items()))

    def _receive_all(self) -> dict[int, Any]:
        results: dict[int, Any] = {}
        while self.busy:
            with building():  # the role itself does not hang, whatever a copy does
                results |= self._receive(_POLL_SECONDS)
        return results

    def _receive(self, wait: float) -> dict[int, Any]:
        results = {key.data: self._result(key.data) for key, _ in self._selector.select(wait)}
        index, began = next(iter(self.busy.items()), (None, time.monotonic()))
        if self._limit and time.monotonic() - began > self._limit:
            raise RunError(
                f"copy {index} of environment {self._name!r} made no step in {self._limit:.0f} s. "
                "If that is normal, raise the setting `patience`"
            )
        return results

    def _result(self, index: int) -> Any:
        try:
            result = self._sockets[index].recv()
        except (EOFError, ConnectionError):
            raise self._died(index) from None
        del self.busy[index]
        if isinstance(result, Raised):
            raise result.error
        return result

    def _died(self, index: int) -> RunError:
        return RunError(f"the process of copy {index} of environment {self._name!r} has died")

    def attribute(self, name: str) -> Any:
        self.send(0, getattr, name)
        return self._receive_all()[0]

    def close(self) -> None:
        """Close the copies, and wait until their processes have ended."""
        self._selector.close()
        for socket in self._sockets:
            socket.close()
        if self._parent:
            with building():
                self._parent.wait()
