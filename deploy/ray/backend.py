"""The backend that runs each role in a Ray actor of its own. Ray places the processes and replaces those that die.

The supervisor calls a `Worker` twice for each start of its role. The answer to `prepare` shows that the process exists,
and only then is `run` sent, which returns when the role ends. Meanwhile they communicate through the `HealthBoard`.
"""

import contextlib
import itertools
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import psutil

from actors.environments.ids import pack_given
from deploy.backend import Ended, RoleSpec
from deploy.ray import role_log
from deploy.ray.balance import Crowding, moves
from deploy.ray.health import HealthBoard, HealthReport, report_interval
from deploy.ray.places import NODE_LABEL, Request, Scheduler
from deploy.ray.setup import joined_ray, local_ray
from deploy.ray.worker import ProcessEnvironment, Worker, open_relayed_link
from deploy.role_kinds import RoleId
from protocol.messages import MAX_ACTORS
from protocol.process.lifecycle import BUILDING_PATIENCE_FACTOR
from protocol.process.meters import usable_cores
from protocol.process.role import Role
from protocol.transport.access import Access, KeyPair, Meeting
from protocol.transport.link import Link
from protocol.transport.routing import open_link

BOARD_PATIENCE_SECONDS = 60.0
SURVEY_SECONDS = 2.0  # between two looks at which hosts a cluster has


@dataclass
class _WorkerState:
    """What the supervisor knows of the Ray actor that hosts one role."""

    spec: RoleSpec
    handle: Any = None  # None until Ray is asked for a process
    request: Request | None = None  # what Ray was asked for
    ticket: int = 0  # identifies this start of the role at the health board
    seed: np.random.SeedSequence | None = None
    stopping: bool = False
    make: Callable[[], Role] | None = None  # set while the role waits for its process to answer
    run: Any = None  # the outstanding call of `Worker.run`
    prepare: Any = None  # the outstanding call of `Worker.prepare`
    node: str = ""  # the id of its Ray node, once its process has answered
    destination: str = ""  # the node to which an actor was moved
    process: psutil.Process | None = None  # if it is on this machine
    started_at: float = 0.0
    progress: int = 0
    building: bool = True
    seconds_since_step: float = 0.0
    seconds_since_answer: float = 0.0


class RayBackend:
    """Runs roles on a private Ray, or on the cluster whose head is at `cluster`.

    A role that makes no step for `patience` seconds is killed and reported as dead. A `patience` of 0 waits for ever.
    """

    def __init__(self, logs: Path, gpus: int, patience: float, cluster: str | None) -> None:
        self._logs = logs
        self._patience = patience
        self._in_cluster = cluster is not None
        self._destinations: dict[RoleId, str] = {}  # the new nodes of actors that are stopping in order to move
        self._crowding = Crowding()
        self._workers: dict[RoleId, _WorkerState] = {}
        self._ended: list[Ended] = []
        self._tickets = itertools.count(1)
        self._given = pack_given()
        self._cleanup = contextlib.ExitStack()
        self._ray = self._cleanup.enter_context(joined_ray(cluster) if cluster else local_ray(gpus))
        self.host: str = self._ray.util.get_node_ip_address()
        self._environment = ProcessEnvironment.capture(self._ray.get_runtime_context().get_node_id())
        self._scheduler = Scheduler(self._ray, self._environment.node)
        # No CPUs are reserved, since a request for more than there are would wait for ever.
        self._worker_class = self._ray.remote(num_cpus=0, max_restarts=-1)(Worker)
        on_this_node = {NODE_LABEL: self._environment.node}
        board_class = self._ray.remote(num_cpus=0, max_restarts=-1, max_concurrency=2 * MAX_ACTORS)(HealthBoard)
        self._board = board_class.options(label_selector=on_this_node).remote()
        self._collect: Any = None  # the outstanding call of `HealthBoard.collect`
        self._seconds_without_board = 0.0
        self._checked_at = time.monotonic()
        self._surveyed_at = time.monotonic()

    def connector(self, access: Access, for_actors: bool = False) -> Callable[[], Link]:
        return partial(open_relayed_link if for_actors and self._in_cluster else open_link, access)

    def clock(self) -> Callable[[], float]:
        return time.monotonic

    def start(self, spec: RoleSpec, make: Callable[[], Role], seed: np.random.SeedSequence) -> None:
        worker = self._workers.setdefault(spec.role, _WorkerState(spec))
        worker.ticket = next(self._tickets)
        worker.seed = seed
        worker.stopping = False
        worker.make = make
        worker.node = ""
        worker.destination = self._destinations.pop(spec.role, "")
        worker.process = None
        worker.started_at = time.monotonic()
        worker.progress = 0
        worker.building = True
        worker.seconds_since_step = 0.0
        worker.seconds_since_answer = 0.0
        if spec.device != "cpu" or spec.group_size > 1:  # its request depends on which hosts there are
            self._scheduler.refresh()
        if worker.handle:
            self._await_process(worker)
        else:
            self._place(worker)

    def _place(self, worker: _WorkerState) -> None:
        """Ask Ray for a process, or ask again if hosts have come or gone and another request suits them."""
        spec = worker.spec
        request = self._scheduler.request(spec, worker.destination)
        if request == worker.request:
            return
        if worker.handle:
            self._ray.kill(worker.handle)
        worker.request = request
        worker.handle = None
        worker.prepare = None
        worker.node = ""
        worker.process = None
        if request:
            placed = self._worker_class.options(**self._scheduler.options(spec, request))
            worker.handle = placed.remote(spec, self._environment, self._log(spec.role))
            self._await_process(worker)

    def _await_process(self, worker: _WorkerState) -> None:
        # Ray may retry this call on a new process. It must not retry `run`, as each incarnation needs its own seeds.
        worker.prepare = worker.handle.prepare.options(max_task_retries=-1).remote(self._board, worker.ticket)

    def _log(self, role: RoleId) -> Path:
        return self._logs / f"{role.name}.log"

    def stop(self, role: RoleId) -> None:
        worker = self._workers[role]
        if worker.make:  # it never started, so it has nothing to close
            self.kill(role)
            self._ended.append(Ended(role))
        else:
            worker.stopping = True
            self._board.stop.remote(worker.ticket)

    def kill(self, role: RoleId) -> None:
        worker = self._workers.pop(role, None)
        if worker and worker.handle:
            self._ray.kill(worker.handle)
            if worker.process:  # Ray is slow to end a frozen process, which meanwhile holds its port and its locks
                with contextlib.suppress(psutil.Error):
                    worker.process.kill()

    def poll(self, seconds: float) -> list[Ended]:
        workers = self._workers.values()
        calls = {call: worker for worker in workers for call in (worker.run, worker.prepare) if call}
        if not calls:
            time.sleep(seconds)
        elif not self._ended:
            for call in self._returned(list(calls), seconds):
                worker = calls[call]
                if self._workers.get(worker.spec.role) is worker:  # or an earlier result has had it killed
                    self._on_return(worker, call)
        self._check_health()
        ended, self._ended = self._ended, []
        return ended

    def _returned(self, calls: list[Any], seconds: float) -> list[Any]:
        """Wait up to `seconds` for one of the calls to return, and give all that have."""
        ready, _ = self._ray.wait(calls, timeout=seconds)
        if ready:
            ready, _ = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        return list(ready)

    def _on_return(self, worker: _WorkerState, call: Any) -> None:
        role = worker.spec.role
        is_run = call == worker.run
        if is_run:
            worker.run = None
        else:
            worker.prepare = None
        try:
            result = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            self._scheduler.refresh()  # its host may be lost
            if worker.make and isinstance(error, self._ray.exceptions.ActorUnschedulableError):
                worker.request = None  # it never started, and `_place_waiting` finds it another host
            else:
                worker.make = None
                self._on_failure(worker, error)
            return
        if not is_run:
            self._on_prepared(worker, *result)
            return
        if result.error:
            self.kill(role)  # the restart gets a fresh process, free of whatever the failed role still holds
            if not worker.process:  # on another host, whose last output no health report will bring
                role_log.append(self._log(role), f"{result.error}\n".encode())
        self._ended.append(result)

    def _on_failure(self, worker: _WorkerState, error: Exception) -> None:
        role = worker.spec.role
        exceptions = self._ray.exceptions
        if isinstance(
            error, exceptions.RayActorError | exceptions.OutOfMemoryError | exceptions.ActorUnschedulableError
        ):
            cause = f"its process died. See logs/{role.name}.log\n{error}"
            self._ended.append(Ended(role, cause, time.monotonic() - worker.started_at, "died"))
        else:
            self._ended.append(Ended(role, str(error)))

    def _on_prepared(self, worker: _WorkerState, node: str, pid: int) -> None:
        """Run the role whose process has answered. A group waits until all its roles have a process."""
        worker.node = node
        self._crowding.record_arrival(node, time.monotonic())
        if node == self._environment.node:
            with contextlib.suppress(psutil.Error):
                worker.process = psutil.Process(pid)
        group = [worker]
        if worker.spec.group_size > 1:
            group = [one for one in self._workers.values() if one.make and one.spec.role.kind == worker.spec.role.kind]
        nodes = {member.node for member in group}
        if "" in nodes:
            return
        options = {"meeting": Meeting(self._free_address(), KeyPair.generate())} if len(nodes) > 1 else {}
        # These need no environment, and unpickling one might import torch.
        given = None if worker.spec.role.kind in ("replay", "relay") else self._given
        for member in group:
            assert member.make
            member.run = member.handle.run.remote(
                cloudpickle.dumps(partial(member.make, **options)), member.seed, given
            )
            member.started_at = time.monotonic()
            member.make = None

    def _free_address(self) -> str:
        with socket.create_server((self.host, 0)) as probe:
            return f"{self.host}:{probe.getsockname()[1]}"

    def _check_health(self) -> None:
        """When a round is due, read the health reports, kill the roles that hang, and ask for the next reports."""
        now = time.monotonic()
        interval = report_interval(len(self._workers))
        if now < self._checked_at + interval:
            return
        # Time in which the supervisor or the board stood still counts against no role.
        elapsed = min(now - self._checked_at, 2 * interval)
        self._checked_at = now
        self._place_waiting()
        if self._collect:
            if not self._ray.wait([self._collect], timeout=0)[0]:
                self._await_board(elapsed)
                return
            with contextlib.suppress(self._ray.exceptions.RayError):  # the board has died, and Ray restarts it
                self._read_reports(self._ray.get(self._collect))
                self._kill_hanging(elapsed, interval)
        self._seconds_without_board = 0.0
        self._collect = self._board.collect.remote({one.ticket: one.stopping for one in self._workers.values()})

    def _await_board(self, elapsed: float) -> None:
        """Restart a health board that is frozen."""
        self._seconds_without_board += elapsed
        if self._seconds_without_board > BOARD_PATIENCE_SECONDS:
            self._seconds_without_board = 0.0
            self._ray.kill(self._board, no_restart=False)

    def _read_reports(self, reports: list[tuple[int, HealthReport]]) -> None:
        workers = {worker.ticket: worker for worker in self._workers.values()}
        for ticket, report in reports:
            if worker := workers.get(ticket):
                role_log.append(self._log(worker.spec.role), report.printed)
                worker.seconds_since_answer = 0.0
                if (report.progress, report.building) != (worker.progress, worker.building):
                    worker.progress = report.progress
                    worker.building = report.building
                    worker.seconds_since_step = 0.0

    def _kill_hanging(self, elapsed: float, interval: float) -> None:
        for role, worker in list(self._workers.items()):
            if not worker.run:
                continue
            if self._hangs(worker, interval):
                self.kill(role)
                stalled = worker.seconds_since_step
                symptom = "it had not closed after" if worker.stopping else "it made no step in"
                cause = f"{symptom} {stalled:.0f} s. If that is normal, raise the setting `patience`"
                self._ended.append(Ended(role, cause, time.monotonic() - worker.started_at - stalled, "died"))
            else:
                worker.seconds_since_step += elapsed
                worker.seconds_since_answer += elapsed

    def _hangs(self, worker: _WorkerState, interval: float) -> bool:
        if not self._patience:
            return False
        step_limit = self._patience * BUILDING_PATIENCE_FACTOR if worker.building else self._patience
        if worker.spec.patience:
            step_limit *= 2
        # Reports and rounds are not in step, so a healthy role may miss one round.
        step_limit = max(step_limit, 2 * interval)
        return worker.seconds_since_step > step_limit or worker.seconds_since_answer > self._patience + 2 * interval

    def _place_waiting(self) -> None:
        """Look at which hosts there are, and renew the requests of the roles that have no process."""
        now = time.monotonic()
        waiting = [worker for worker in self._workers.values() if worker.make]
        if waiting or (self._in_cluster and now > self._surveyed_at + SURVEY_SECONDS):
            self._surveyed_at = now
            self._scheduler.refresh()
        for worker in waiting:
            if worker.destination and self._crowding.overdue(worker.destination, worker.started_at, now):
                fitting = sum(one.node == worker.destination for one in self._actors())
                self._crowding.record_full(worker.destination, fitting, now)
                worker.destination = ""
            self._place(worker)

    def pending(self) -> dict[RoleId, str]:
        workers = self._workers.values()
        placed = [(worker.spec, worker.request) for worker in workers if worker.request and not worker.make]
        return {
            worker.spec.role: (
                "waiting for the other learners" if worker.node else self._scheduler.why_waiting(worker.spec, placed)
            )
            for worker in workers
            if worker.make
        }

    def _actors(self) -> list[_WorkerState]:
        return [worker for worker in self._workers.values() if worker.spec.any_host]

    def actor_hosts(self) -> list[str]:
        return [node.id for node in self._scheduler.nodes.values() if node.takes_actors and self._in_cluster]

    def _room_by_node(self, spec: RoleSpec) -> dict[str, int]:
        return self._crowding.limit(self._scheduler.room(spec), time.monotonic())

    def room(self, spec: RoleSpec) -> int:
        return sum(self._room_by_node(spec).values())

    def cores(self) -> int:
        offered = int(sum(node.cores for node in self._scheduler.nodes.values() if node.takes_actors))
        return offered if self._in_cluster else min(offered, usable_cores())  # Ray heeds a quota, but no affinity

    def rebalance(self) -> list[RoleId]:
        actors = self._actors()
        # An actor that is starting may yet land on the host that has too few.
        if not (self._in_cluster and actors) or any(actor.stopping or not actor.run for actor in actors):
            return []
        self._destinations = moves({one.spec.role: one.node for one in actors}, self._room_by_node(actors[0].spec))
        return list(self._destinations)

    def close(self) -> None:
        for role in list(self._workers):  # a cluster outlives the run, and would keep their processes
            self.kill(role)
        self._ray.kill(self._board)
        self._cleanup.close()
