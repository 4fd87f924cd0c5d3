"""The `--serial` backend: steps all roles in turn in this process, so that a seeded run repeats exactly."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np
import torch

from deploy.backend import Ended, RoleSpec
from deploy.profiling import Profiled
from deploy.role_kinds import RoleId
from protocol.messages import MAX_ACTORS
from protocol.process.global_random import (
    global_states,
    keeping_global_generators,
    seed_global_generators,
    set_global_states,
)
from protocol.process.kept import keeping_open
from protocol.process.lifecycle import building, closing_leftovers, outage_seconds, waiting_out_outages
from protocol.process.role import Role
from protocol.process.watchdog import Watchdog
from protocol.transport.access import LOOPBACK, Access
from protocol.transport.link import Link
from protocol.transport.routing import direct_link
from replay_server.server import ReplayServer

# Turns between two polls of the server's socket. Only outside clients use it, and polling slows the run.
SOCKET_EVERY = 8


class SerialBackend:
    """Nothing is restarted: a role's exception reaches the caller as it is, for a debugger to catch.

    `patience` limits a step that hangs, of which `log` is told, and the wait for an environment that is out of reach.
    """

    host = LOOPBACK

    def __init__(self, patience: float, log: Callable[[str], None]) -> None:
        self._roles: dict[RoleId, Profiled] = {}
        self._ended: list[Ended] = []
        self._turns = 0
        self._threads: dict[RoleId, int] = {}
        self._callers_threads = torch.get_num_threads()
        self._generator_states = global_states()
        self._cleanup = ExitStack()
        self._watchdog = self._cleanup.enter_context(closing(Watchdog(patience, log)))
        self._cleanup.enter_context(waiting_out_outages(outage_seconds(patience)))
        self._cleanup.enter_context(closing_leftovers())
        self._cleanup.enter_context(keeping_open())

    @contextmanager
    def _roles_generators(self) -> Iterator[None]:
        """Switch `random` and `np.random` to the states that the roles share, and that nothing else draws from."""
        with keeping_global_generators():
            set_global_states(self._generator_states)
            yield
            self._generator_states = global_states()

    def connector(self, access: Access, for_actors: bool = False) -> Callable[[], Link]:
        return partial(self._connect, access)

    def _connect(self, access: Access) -> Link:
        roles = (instance.role for instance in self._roles.values())
        return direct_link(access, [role.handle for role in roles if isinstance(role, ReplayServer)])

    def clock(self) -> Callable[[], float]:
        """Count turns instead of seconds, so that nothing a role does depends on the machine's speed."""
        return lambda: self._turns

    def start(self, spec: RoleSpec, make: Callable[[], Role], seed: np.random.SeedSequence) -> None:
        with self._roles_generators(), self._watchdog.watching(spec.role.name), building():
            seed_global_generators(seed)
            self._roles[spec.role] = Profiled(make(), spec.profiled)
        self._threads[spec.role] = spec.threads

    def stop(self, role: RoleId) -> None:
        if instance := self._roles.pop(role, None):
            with self._watchdog.watching(role.name):
                self._ended.append(Ended(role, profile=instance.close()))

    def kill(self, role: RoleId) -> None:
        self._roles.pop(role, None)

    def poll(self, seconds: float) -> list[Ended]:
        deadline = time.monotonic() + seconds
        with self._roles_generators(), self._watchdog.watching(""):
            while not self._ended and time.monotonic() < deadline:
                self._take_turn()
        ended, self._ended = self._ended, []
        return ended

    def _take_turn(self) -> None:
        self._turns += 1
        for role, instance in list(self._roles.items()):
            if role.kind == "replay" and self._turns % SOCKET_EVERY:
                continue
            if torch.get_num_threads() != self._threads[role]:
                torch.set_num_threads(self._threads[role])
            self._watchdog.watch(role.name)
            if not instance.step(0.0):
                self.stop(role)

    def pending(self) -> dict[RoleId, str]:
        return {}

    def actor_hosts(self) -> list[str]:
        return []

    def room(self, spec: RoleSpec) -> int:
        return MAX_ACTORS

    def cores(self) -> int:
        return 1

    def rebalance(self) -> list[RoleId]:
        return []

    def close(self) -> None:
        # Roles are left only after an exception. Replay must still release its ports and its locks.
        self._watchdog.watch("an environment that was being closed")
        with self._cleanup:
            for role in list(self._roles):
                if role.kind == "replay":
                    self.stop(role)
        self._roles.clear()
        torch.set_num_threads(self._callers_threads)
