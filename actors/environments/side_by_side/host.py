"""What runs in the copies' processes: a parent that forks them and outlives them, and each one's loop of calls."""

import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from actors.environments.ids import Kind, kind_of, unpack_given
from actors.environments.registry import find_source
from protocol.errors import RunError, exit_as_error, redact_tracebacks, redacted_traceback
from protocol.process.global_random import seed_global_generators
from protocol.process.lifecycle import building, closing_leftovers, outage_seconds, waiting_out_outages
from protocol.process.watchdog import Watchdog

FINISH_SECONDS = 3.0  # for a call that is under way when play ends. Then it is interrupted
CLOSE_SECONDS = 30.0  # for the environments' own `close`. Then their processes are killed


@dataclass(frozen=True)
class Plan:
    """What the processes are to do. It names none of the user's code, which only the copies' own processes import."""

    name: str  # of the environment
    given: bytes  # from `pack_given`
    build: Callable[[], Any]  # makes one copy, and passes it to `close_with_role`
    patience: float
    sockets: list[int]  # a file descriptor for each copy
    seed: np.random.SeedSequence  # for the global generators


@dataclass(frozen=True)
class Raised:
    """The reply to a call that raised."""

    error: Exception


def main(descriptor: int) -> None:
    """Read a `Plan` from this socket, and fork the copies. Once the socket closes, see to it that they all end."""
    redact_tracebacks()
    owner = Connection(descriptor)
    plan: Plan = owner.recv()
    fork = multiprocessing.get_context("fork")
    copies = []
    for index, seed in enumerate(plan.seed.spawn(len(plan.sockets))):
        copies.append(fork.Process(target=_host, args=(plan, index, seed, owner)))
        copies[-1].start()
        os.close(plan.sockets[index])
    owner.poll(None)
    for seconds, end in ((FINISH_SECONDS, BaseProcess.terminate), (CLOSE_SECONDS, BaseProcess.kill)):
        deadline = time.monotonic() + seconds
        for copy in copies:
            copy.join(max(deadline - time.monotonic(), 0))
        for copy in copies:
            end(copy)


def _host(plan: Plan, index: int, seed: np.random.SeedSequence, owner: Connection) -> None:
    """Build one copy, and answer calls until its socket closes."""
    owner.close()
    for descriptor in plan.sockets[index + 1 :]:
        os.close(descriptor)
    os.set_inheritable(plan.sockets[index], False)  # or a simulator that the copy starts would hide its death
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        closing(Connection(plan.sockets[index])) as caller,
        waiting_out_outages(outage_seconds(plan.patience)),
        closing(Watchdog(plan.patience, print)) as watchdog,
        closing_leftovers(),
    ):
        with suppress(EOFError, ConnectionError, KeyboardInterrupt):
            copy = _attempt(_build, plan, seed)
            caller.send(copy if isinstance(copy, Raised) else None)
            while True:
                call, arguments = caller.recv()
                with watchdog.watching(f"a copy of {plan.name}"):
                    result = _attempt(call, copy, *arguments)
                caller.send(result)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _build(plan: Plan, seed: np.random.SeedSequence) -> Any:
    """The generators are seeded after the import and again after the constructor, either of which may fix their seed.

    Copies that share one generator draw different numbers even then, and so must these.
    """
    for_building, for_playing = seed.spawn(2)
    with building():
        unpack_given(plan.given)
        if kind_of(plan.name) is not Kind.OPENSPIEL:
            find_source(plan.name)
        _seed_generators(for_building)
        copy = plan.build()
        _seed_generators(for_playing)
    return copy


def _seed_generators(seed: np.random.SeedSequence) -> None:
    seed_global_generators(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int(seed.generate_state(1)[0]))


def _attempt(call: Callable[..., Any], *arguments: Any) -> Any:
    """The call's result, or its error with the traceback as a note."""
    try:
        with exit_as_error():
            return call(*arguments)
    except Exception as error:
        shown = redacted_traceback(error)
        try:
            sent: Exception = pickle.loads(pickle.dumps(error))
        except Exception:  # an error's class may be local, or take other arguments than it keeps
            return Raised(RunError(shown))
        sent.add_note(f"In the copy's own process:\n{shown}")
        return Raised(sent)
