"""What code deep inside a role tells the process that hosts it: that it is making progress, and what it has opened."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet


@dataclass
class Progress:
    """The evidence by which a health check tells a slow role from one that hangs."""

    count: int = 0  # rises with each step of the role, and with each part that it builds
    building: int = 0  # how many `building` blocks are under way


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
            except Exception:  # it must hide neither the role's own error nor the other resources
                with suppress(OSError):
                    traceback.print_exc()
