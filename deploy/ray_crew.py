"""Each role in a Ray actor of its own. Ray places the processes and brings back those that die."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from deploy import role_log
from deploy.crew import Ended, Post
from deploy.ray_setup import ACTORS_LABEL, joined_ray, local_ray
from deploy.worker import Pulse, Surroundings, Worker
from protocol.access import Access
from protocol.link import Link, SocketLink
from protocol.role import Role

PULSE_SECONDS = 0.5
PULSES_PER_SECOND = 100  # at most, of all roles together
# Building a role may compile, or read a long journal.
BUILDING_PATIENCE = 10


@dataclass
class _Member:
    post: Post
    handle: Any
    life: int = 0
    make: Callable[[], Role] | None = None  # until its process has answered
    run: Any = None
    pulse: Any = None
    process: psutil.Process | None = None  # if it is on this machine
    since: float = 0.0
    steps: int = 0
    stalled: float = 0.0  # seconds since its last step
    silent: float = 0.0  # seconds since its last answer


class RayCrew:
    """A role that makes no step for `patience` seconds is ended, as if it had died. 0 waits for ever."""

    def __init__(self, logs: Path, gpus: int, patience: float, cluster: str | None) -> None:
        self._logs, self._patience = logs, patience
        self._members: dict[str, _Member] = {}
        self._ended: list[Ended] = []
        self._cleanup = contextlib.ExitStack()
        self._ray = self._cleanup.enter_context(joined_ray(cluster) if cluster else local_ray(gpus))
        self.host: str = self._ray.util.get_node_ip_address()
        self._surroundings = Surroundings.here(self._ray.get_runtime_context().get_node_id())
        # No CPUs are reserved, since a request for more than there are would wait for ever.
        self._worker = self._ray.remote(num_cpus=0, max_restarts=-1, max_concurrency=2)(Worker)
        self._pulsed = time.monotonic()

    def connector(self, access: Access) -> Callable[[], Link]:
        return partial(SocketLink, access.replay, access)

    def clock(self) -> Callable[[], float]:
        return time.monotonic

    def start(self, post: Post, make: Callable[[], Role]) -> None:
        if post.name not in self._members:
            place = {ACTORS_LABEL: "!no"} if post.roaming else {"ray.io/node-id": self._surroundings.node}
            strategy = "SPREAD" if post.roaming else "DEFAULT"
            placed = self._worker.options(
                num_gpus=post.gpus, memory=post.memory or None, label_selector=place, scheduling_strategy=strategy
            )
            self._members[post.name] = _Member(post, placed.remote(post, self._surroundings, self._log(post.name)))
        member = self._members[post.name]
        member.life, member.make, member.since = member.life + 1, make, time.monotonic()
        member.steps, member.stalled, member.silent, member.process = 0, 0.0, 0.0, None
        # Ray may send this call again, and not `run`: each life of a role needs seeds of its own.
        member.pulse = member.handle.pulse.options(max_task_retries=-1).remote()

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def stop(self, name: str) -> None:
        member = self._members[name]
        if member.make:
            self.dismiss(name)
            self._ended.append(Ended(name))
        else:
            member.handle.stop.remote(member.life)

    def dismiss(self, name: str) -> None:
        if member := self._members.pop(name, None):
            self._ray.kill(member.handle)
            if member.process:  # at once, since a frozen one holds its port and its locks
                with contextlib.suppress(psutil.Error):
                    member.process.kill()

    def tend(self, seconds: float) -> list[Ended]:
        calls = {call: member for member in self._members.values() for call in (member.run, member.pulse) if call}
        if not calls:
            time.sleep(seconds)
        elif not self._ended and self._ray.wait(list(calls), timeout=seconds)[0]:
            for call in self._ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
                member = calls[call]
                if self._members.get(member.post.name) is member:
                    self._on_return(member, call)
        self._take_pulses()
        ended, self._ended = self._ended, []
        return ended

    def _on_return(self, member: _Member, call: Any) -> None:
        name, ran = member.post.name, call == member.run
        member.run, member.pulse = (None, member.pulse) if ran else (member.run, None)
        try:
            result = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            if ran or member.make:
                member.make = None
                self._on_failure(member, error)
            return
        if not ran:
            self._on_pulse(member, result)
            return
        if result.error:  # a fresh process, free of whatever the failed role still holds
            self.dismiss(name)
            if not member.process:
                role_log.append(self._log(name), f"{result.error}\n".encode())
        self._ended.append(result)

    def _on_failure(self, member: _Member, error: Exception) -> None:
        name, exceptions = member.post.name, self._ray.exceptions
        if isinstance(error, exceptions.RayActorError | exceptions.OutOfMemoryError):
            cause = f"its process died. See logs/{name}.log\n{error}"
            self._ended.append(Ended(name, cause, time.monotonic() - member.since, "died"))
        else:
            self._ended.append(Ended(name, str(error)))

    def _on_pulse(self, member: _Member, pulse: Pulse) -> None:
        role_log.append(self._log(member.post.name), pulse.printed)
        member.silent = 0.0
        if member.make:
            member.run, member.since = member.handle.run.remote(member.make, member.life), time.monotonic()
            member.make = None
            with contextlib.suppress(psutil.Error):
                member.process = psutil.Process(pulse.pid) if pulse.pid else None
        elif pulse.steps != member.steps:
            member.steps, member.stalled = pulse.steps, 0.0

    def _take_pulses(self) -> None:
        now, interval = time.monotonic(), max(PULSE_SECONDS, len(self._members) / PULSES_PER_SECOND)
        if now < self._pulsed + interval:
            return
        # Time in which the supervisor itself stood still counts against no role.
        passed, self._pulsed = min(now - self._pulsed, 2 * interval), now
        for name, member in [(name, member) for name, member in self._members.items() if member.run]:
            limit = self._patience * (1 if member.steps else BUILDING_PATIENCE)
            if self._patience and (member.stalled > limit or member.silent > self._patience + interval):
                self.dismiss(name)
                cause = f"it made no step in {member.stalled:.0f} s. If that is normal, raise the setting `patience`"
                self._ended.append(Ended(name, cause, now - member.since - member.stalled, "died"))
                continue
            member.stalled, member.silent = member.stalled + passed, member.silent + passed
            member.pulse = member.pulse or member.handle.pulse.remote()

    def pending(self) -> dict[str, str]:
        waiting = {name: member.post for name, member in self._members.items() if member.make}
        nodes = [node for node in self._ray.nodes() if node["Alive"]] if waiting else []
        placed = [member.post for member in self._members.values() if not member.make]
        gpus = sum(node["Resources"].get("GPU", 0) for node in nodes) - sum(post.gpus for post in placed)
        hosts = [node for node in nodes if node["Labels"].get(ACTORS_LABEL) != "no"]
        memory = sum(node["Resources"].get("memory", 0) for node in hosts) - sum(post.memory for post in placed)

        def why(post: Post) -> str:
            if post.roaming and not hosts:
                return "waiting for a host that takes actors"
            if post.gpus > gpus + 1e-6:
                return f"waiting for {post.gpus:g} of a GPU, with {max(0, gpus):.2g} free"
            if post.memory > max(0, memory):
                return f"waiting for {post.memory / 1e6:.0f} MB of memory, with {max(0, memory) / 1e6:.0f} MB free"
            return "its process is starting"

        return {name: why(post) for name, post in waiting.items()}

    def close(self) -> None:
        for name in list(self._members):  # a cluster outlives the run
            self.dismiss(name)
        self._cleanup.close()
