"""Keeps a simulator open between its users in one process: the launch's trial, an actor and the evaluations."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from protocol.process.lifecycle import Closable, close_with_role

C = TypeVar("C", bound=Closable)


@dataclass(eq=False)
class Loan(Generic[C]):
    """One user's hold on a simulator."""

    simulator: C
    name: str = ""
    recipe: object = None  # what it was built from
    ended: bool = False

    def close(self) -> None:
        """Give the simulator back. It is closed, unless it is kept for its next user. A second call does nothing."""
        if self.ended:
            return
        self.ended = True
        if self not in (_loans.get() or ()):
            self.simulator.close()


# The newest loan of each simulator that is kept, or None outside `keeping_open`.
_loans: ContextVar[list[Loan[Any]] | None] = ContextVar("loans", default=None)
os.register_at_fork(after_in_child=lambda: _loans.set(None))  # a child must not drive its parent's simulators


@contextmanager
def keeping_open() -> Iterator[None]:
    """In this block, a simulator that is given back stays open for its next user. The outermost block closes all."""
    if _loans.get() is not None:
        yield
        return
    loans: list[Loan[Any]] = []
    token = _loans.set(loans)
    try:
        yield
    finally:
        _loans.reset(token)
        with ExitStack() as stack:
            for loan in loans:
                stack.callback(loan.simulator.close)


def borrow(name: str, recipe: object, build: Callable[[], C]) -> Loan[C]:
    """The simulator `name`: a free one that was built from an equal `recipe`, or else a new one from `build`.

    Free ones of other recipes are closed first, so no more are ever open than were in use at once. With a `recipe` of
    None, it is not kept.
    """
    loans = _loans.get()
    if loans is None or recipe is None:
        loan = Loan(build())
        close_with_role(loan.simulator)
        return loan
    free = next((loan for loan in loans if loan.ended and (loan.name, loan.recipe) == (name, recipe)), None)
    if free:
        loans.remove(free)
    else:
        close_kept(name)
    loan = Loan(free.simulator if free else build(), name, recipe)
    loans.append(loan)
    return loan


def close_kept(name: str | None = None) -> None:
    """Close the simulators that nobody is using, or those called `name`, so that another process can open them."""
    loans = _loans.get() or []
    for loan in [loan for loan in loans if loan.ended and name in (None, loan.name)]:
        loans.remove(loan)
        loan.simulator.close()
