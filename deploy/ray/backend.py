"""Each role in a Ray actor of its own. Ray places the processes and brings back those that die."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from deploy.backend import Ended, RoleSpec
from deploy.ray import role_log
from deploy.ray.places import Places, Request
from deploy.ray.setup import joined_ray, local_ray
from deploy.ray.worker import HealthReport, Surroundings, Worker
from protocol.role import Role
from protocol.transport.access import Access
from protocol.transport.link import Link, SocketLink

HEALTH_CHECK_SECONDS = 0.5
HEALTH_CHECKS_PER_SECOND = 100  # at most, of all roles together
# Building a role may compile, or read a long journal.
BUILDING_PATIENCE = 10


@dataclass
class _Member:
    spec: RoleSpec
    handle: Any = None  # None until Ray is asked for a process
    request: Request | None = None
    incarnation: int = 0
    make: Callable[[], Role] | None = None  # until its process has answered
    run: Any = None
    health_check: Any = None
    process: psutil.Process | None = None  # if it is on this machine
    since: float = 0.0
    steps: int = 0
    stalled: float = 0.0  # seconds since its last step
    silent: float = 0.0  # seconds since its last answer


class RayBackend:
    """A role that makes no step for `patience` seconds is ended, as if it had died. 0 waits for ever."""

    def __init__(self, logs: Path, gpus: int, patience: float, cluster: str | None) -> None:
        self._logs, self._patience = logs, patience
        self._members: dict[str, _Member] = {}
        self._ended: list[Ended] = []
        self._cleanup = contextlib.ExitStack()
        self._ray = self._cleanup.enter_context(joined_ray(cluster) if cluster else local_ray(gpus))
        self.host: str = self._ray.util.get_node_ip_address()
        self._surroundings = Surroundings.here(self._ray.get_runtime_context().get_node_id())
        self._places = Places(self._ray, self._surroundings.node)
        # No CPUs are reserved, since a request for more than there are would wait for ever.
        self._worker = self._ray.remote(num_cpus=0, max_restarts=-1, max_concurrency=2)(Worker)
        self._checked_at = time.monotonic()

    def connector(self, access: Access) -> Callable[[], Link]:
        return partial(SocketLink, access.replay, access)

    def clock(self) -> Callable[[], float]:
        return time.monotonic

    def start(self, spec: RoleSpec, make: Callable[[], Role]) -> None:
        member = self._members.setdefault(spec.name, _Member(spec))
        member.incarnation, member.make, member.since = member.incarnation + 1, make, time.monotonic()
        member.steps, member.stalled, member.silent, member.process = 0, 0.0, 0.0, None
        if spec.device != "cpu":  # its request depends on which hosts there are
            self._places.refresh()
        if member.handle:
            self._await_process(member)
        else:
            self._place(member)

    def _place(self, member: _Member) -> None:
        """Ask Ray for a process, or ask anew if hosts have come or gone and another request suits them."""
        spec, request = member.spec, self._places.request(member.spec)
        if request == member.request:
            return
        if member.handle:
            self._ray.kill(member.handle)
        member.request, member.handle, member.health_check = request, None, None
        if request:
            placed = self._worker.options(**self._places.options(spec, request))
            member.handle = placed.remote(spec, self._surroundings, self._log(spec.name))
            self._await_process(member)

    def _await_process(self, member: _Member) -> None:
        # Ray may send this call again, and not `run`: each life of a role needs seeds of its own.
        member.health_check = member.handle.health_check.options(max_task_retries=-1).remote()

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def stop(self, name: str) -> None:
        member = self._members[name]
        if member.make:
            self.kill(name)
            self._ended.append(Ended(name))
        else:
            member.handle.stop.remote(member.incarnation)

    def kill(self, name: str) -> None:
        member = self._members.pop(name, None)
        if member and member.handle:
            self._ray.kill(member.handle)
            if member.process:  # at once, since a frozen one holds its port and its locks
                with contextlib.suppress(psutil.Error):
                    member.process.kill()

    def poll(self, seconds: float) -> list[Ended]:
        calls = {
            call: member for member in self._members.values() for call in (member.run, member.health_check) if call
        }
        if not calls:
            time.sleep(seconds)
        elif not self._ended and self._ray.wait(list(calls), timeout=seconds)[0]:
            for call in self._ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
                member = calls[call]
                if self._members.get(member.spec.name) is member:
                    self._on_return(member, call)
        self._check_health()
        ended, self._ended = self._ended, []
        return ended

    def _on_return(self, member: _Member, call: Any) -> None:
        name, ran = member.spec.name, call == member.run
        member.run, member.health_check = (None, member.health_check) if ran else (member.run, None)
        try:
            result = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            if ran or member.make:
                member.make = None
                self._on_failure(member, error)
            return
        if not ran:
            self._on_health_report(member, result)
            return
        if result.error:  # a fresh process, free of whatever the failed role still holds
            self.kill(name)
            if not member.process:
                role_log.append(self._log(name), f"{result.error}\n".encode())
        self._ended.append(result)

    def _on_failure(self, member: _Member, error: Exception) -> None:
        name, exceptions = member.spec.name, self._ray.exceptions
        if isinstance(error, exceptions.RayActorError | exceptions.OutOfMemoryError):
            cause = f"its process died. See logs/{name}.log\n{error}"
            self._ended.append(Ended(name, cause, time.monotonic() - member.since, "died"))
        else:
            self._ended.append(Ended(name, str(error)))

    def _on_health_report(self, member: _Member, health_check: HealthReport) -> None:
        role_log.append(self._log(member.spec.name), health_check.printed)
        member.silent = 0.0
        if member.make:
            member.run, member.since = member.handle.run.remote(member.make, member.incarnation), time.monotonic()
            member.make = None
            with contextlib.suppress(psutil.Error):
                member.process = psutil.Process(health_check.pid) if health_check.pid else None
        elif health_check.steps != member.steps:
            member.steps, member.stalled = health_check.steps, 0.0

    def _check_health(self) -> None:
        now, interval = time.monotonic(), max(HEALTH_CHECK_SECONDS, len(self._members) / HEALTH_CHECKS_PER_SECOND)
        if now < self._checked_at + interval:
            return
        # Time in which the supervisor itself stood still counts against no role.
        passed, self._checked_at = min(now - self._checked_at, 2 * interval), now
        self._place_waiting()
        for name, member in [(name, member) for name, member in self._members.items() if member.run]:
            limit = self._patience * (1 if member.steps else BUILDING_PATIENCE)
            if self._patience and (member.stalled > limit or member.silent > self._patience + interval):
                self.kill(name)
                cause = f"it made no step in {member.stalled:.0f} s. If that is normal, raise the setting `patience`"
                self._ended.append(Ended(name, cause, now - member.since - member.stalled, "died"))
                continue
            member.stalled, member.silent = member.stalled + passed, member.silent + passed
            member.health_check = member.health_check or member.handle.health_check.remote()

    def _place_waiting(self) -> None:
        if waiting := [member for member in self._members.values() if member.make]:
            self._places.refresh()
            for member in waiting:
                self._place(member)

    def pending(self) -> dict[str, str]:
        members = self._members.values()
        placed = [(member.spec, member.request) for member in members if member.request and not member.make]
        return {member.spec.name: self._places.why_waiting(member.spec, placed) for member in members if member.make}

    def close(self) -> None:
        for name in list(self._members):  # a cluster outlives the run
            self.kill(name)
        self._cleanup.close()
