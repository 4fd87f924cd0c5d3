"""What code deep inside a role tells the process that hosts it: that it is making progress, and what it has opened."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakSet

from protocol.errors import redacted_traceback

# Multiplies `patience` while a role is building, which may compile kernels, read a long journal or start a simulator.
BUILDING_PATIENCE_FACTOR = 10
DEFAULT_OUTAGE_SECONDS = 120.0
RETRY_SECONDS = 1.0


@dataclass
class Progress:
    """The evidence by which a health check tells a slow role from one that hangs."""

    count: int = 0  # rises with each step of the role, and with each part that it builds
    building: int = 0  # how many `building` blocks are under way
    stopping: bool = False  # a signal has asked this process to stop, so no long wait should begin or go on


PROGRESS = Progress()


@contextmanager
def building() -> Iterator[None]:
    """Mark work that may be far slower than a step, such as making one copy of an environment.

    Each such block, nested ones too, gets the longer allowance for building before it counts as a hang.
    """
    PROGRESS.building += 1
    PROGRESS.count += 1
    try:
        yield
    finally:
        PROGRESS.count += 1
        PROGRESS.building -= 1


def outage_seconds(patience: float) -> float:
    """How long an environment that has worked may be out of reach. A `patience` of 0 lifts only the limit on hangs."""
    return patience or DEFAULT_OUTAGE_SECONDS


@dataclass
class _Outages:
    seconds: float
    worked: set[str] = field(default_factory=set)  # the names of the environments that have made a step


_outages: ContextVar[_Outages | None] = ContextVar("outages", default=None)


@contextmanager
def waiting_out_outages(seconds: float) -> Iterator[set[str]]:
    """Host roles that wait up to `seconds` for an environment that has worked. Yields the names of those that have."""
    outages = _Outages(seconds)
    token = _outages.set(outages)
    try:
        yield outages.worked
    finally:
        _outages.reset(token)


def has_worked(name: str) -> None:
    """Note that a copy of the environment `name` has made a step, so that a failure to build one may pass."""
    if outages := _outages.get():
        outages.worked.add(name)


def wait_to_retry(name: str, since: float) -> bool:
    """Pause and return True if the environment `name`, failing since that monotonic time, is worth another try."""
    outages = _outages.get()
    if not outages or name not in outages.worked or time.monotonic() >= since + outages.seconds:
        return False
    with building():
        time.sleep(RETRY_SECONDS)
    return True


class Closable(Protocol):
    def close(self) -> None:
        """Release what is held. A second call does nothing."""


_opened: ContextVar[WeakSet[Closable] | None] = ContextVar("opened", default=None)


def close_with_role(resource: Closable) -> None:
    """Have `resource` closed when the role that opened it ends, even by an error. Outside a role this does nothing."""
    opened = _opened.get()
    if opened is not None:
        opened.add(resource)


@contextmanager
def closing_leftovers() -> Iterator[None]:
    """Host roles in this block. At its end, everything that they passed to `close_with_role` is closed."""
    opened: WeakSet[Closable] = WeakSet()
    token = _opened.set(opened)
    try:
        yield
    finally:
        _opened.reset(token)
        for resource in list(opened):
            try:
                resource.close()
            except Exception as error:  # it must hide neither the role's own error nor the other resources
                with suppress(OSError):
                    print(redacted_traceback(error), file=sys.stderr)
