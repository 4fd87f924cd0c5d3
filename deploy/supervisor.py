"""The `repertory train` process: it starts the roles, answers the control socket, and ends the run."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from msgspec.structs import replace

from deploy.backend import Backend
from deploy.monitor import Monitor
from deploy.placement import Placement
from deploy.ray.backend import RayBackend
from deploy.reserve import reserve
from deploy.role_manager import RoleManager
from deploy.roles import RoleFactory, check_playable, count_gpus, serves_act
from deploy.serial_backend import SerialBackend
from deploy.signals import stop_requests
from protocol.errors import InputError, RunError, exit_as_error
from protocol.experiment import Experiment
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.metrics import format_score
from protocol.formats.run_folder import NO_UPDATE_WARNING, RunFolder, RunStatus, State
from protocol.messages import Scale, Status, Stop
from protocol.role import RoleContext
from protocol.transport.access import Access, Keys, free_address
from protocol.transport.listener import Call, Dispatcher, Listener

TICK_SECONDS = 0.1
STATUS_SECONDS = 0.5
# The learner ends the run on time. This much later the supervisor does, should there be no learner.
OVERTIME_SECONDS = 2.0


class Supervisor:
    """The caller holds the folder's lock. `on_status` is called twice a second."""

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        origin: float,
        placement: Placement,
        on_status: Callable[[RunStatus], None],
    ) -> None:
        self._experiment, self._folder, self._origin = experiment, folder, origin
        self._placement, self._serial, self._on_status = placement, placement.serial, on_status
        self._run = experiment.run
        self._status = replace(folder.saved_status(), pid=os.getpid(), actors_wanted=self._run.actors.count)
        self._dispatch = Dispatcher({Status: self._answer_status, Scale: self._scale, Stop: self._stop})
        self._status_due = 0.0

    def run(self) -> None:
        with stop_requests() as self._stop_requests:
            try:
                with ExitStack() as stack, exit_as_error():
                    self._start(stack)
                    state, reason = self._train()
            except BaseException as error:
                with suppress(OSError):  # a full disk may be the cause
                    self._end("failed", str(error) or repr(error))
                raise
            self._end(state, reason)

    def _start(self, stack: ExitStack) -> None:
        folder, keys, gpus = self._folder, Keys.of(self._folder.path), count_gpus()
        folder.logs.mkdir(exist_ok=True)
        stack.enter_context(reserve(folder.logs))
        self._on_status(self._status)
        cluster = self._placement.cluster
        self._backend: Backend = (
            SerialBackend() if self._serial else RayBackend(folder.logs, gpus, self._run.patience, cluster)
        )
        stack.callback(self._backend.close)
        host = self._placement.bind or self._backend.host
        address = free_address(folder.path, "replay", host)
        act = free_address(folder.path, "act", host, taken=address) if serves_act(self._experiment) else ""
        self._listener = stack.enter_context(closing(Listener(f"tcp://{host}:*", keys)))
        keys.grant(folder.path, address, self._listener.address, act)
        folder.write_status(self._status)
        role_context = RoleContext(
            folder,
            self._backend.connector(Access.read(folder.path / "control.json")),
            self._origin,
            incarnation=(self._status.launch, 0),
            clock=self._backend.clock(),
        )
        factory = RoleFactory(self._experiment, address, act, gpus, self._serial, self._placement.profile)
        self._role_manager = RoleManager(self._backend, factory, role_context, self._status)
        self._role_manager.start("replay")
        self._monitor = stack.enter_context(closing(Monitor(folder, self._status, self._origin, role_context.connect)))
        for name in factory.learners:
            self._role_manager.start(name)
        if self._run.evaluation.episodes:
            self._role_manager.start("evaluator")
        if act:
            self._role_manager.start("act")

    def _train(self) -> tuple[State, str]:
        finished: set[str] = set()
        try:
            while not (finished or self._stop_requests or self._overtime()):
                self._role_manager.scale(self._status.actors_wanted)
                finished = self._tick()
            requested = bool(self._stop_requests) and not finished
            earned = "evaluator" in finished
            seconds = time.time() - self._origin
            self._close_roles()
            if not (earned or requested) and self._run.evaluation.episodes:
                self._evaluate_final_weights()
        except (InputError, RunError):
            if not self._serial:
                with suppress(InputError, RunError):
                    self._close_roles()
                    self._close_server()
            raise
        self._close_server()
        if earned:
            return "finished", self._promote_best()
        if requested:
            return "stopped", f"on request ({self._stop_requests[0]})"
        return "finished", f"its budget is spent: it reached {self._limit_reached(seconds)}"

    def _limit_reached(self, seconds: float) -> str:
        """The setting that ended training after `seconds`. Steps come last, as actors send more while they close."""
        stop = self._run.stop
        if 0 < stop.updates <= self._saved_updates():
            return f"stop.updates = {stop.updates:,}"
        if 0 < 60 * stop.minutes <= seconds:
            return f"stop.minutes = {stop.minutes:.4g}"
        return f"stop.steps = {stop.steps:,}"

    def _saved_updates(self) -> int:
        latest = self._folder.checkpoint("latest")
        return Checkpoint.read(latest).counters.updates if latest.exists() else self._status.updates

    def _overtime(self) -> bool:
        return 0 < 60 * self._run.stop.minutes < time.time() - self._origin - OVERTIME_SECONDS

    def _tick(self) -> set[str]:
        finished = self._role_manager.poll(TICK_SECONDS)
        for _ in range(3):  # a new client's handshake, then its request
            if self._listener.wait(0.0):
                for peer, frames in self._listener.requests():
                    self._dispatch(peer, frames)
        self._monitor.update(self._role_manager.running)
        if time.monotonic() > self._status_due:
            self._publish_status()
        return finished

    def _close_roles(self) -> None:
        """All but the server, which takes the actors' last chunks."""
        for name in sorted(self._role_manager.running.union(self._role_manager.closing) - {"replay"}):
            self._role_manager.stop(name)
        while self._role_manager.closing and not self._hurried:
            self._tick()

    @property
    def _hurried(self) -> bool:
        """By a second Ctrl-C."""
        return len(self._stop_requests) > 1

    def _evaluate_final_weights(self) -> None:
        if self._folder.checkpoint("latest").exists():
            self._folder.log("Evaluating the final weights")
            self._role_manager.start("evaluator", final=True)
            while "evaluator" in self._role_manager.running and not self._stop_requests:
                self._tick()
            self._close_roles()

    def _close_server(self) -> None:
        self._monitor.update(self._role_manager.running, wait=1.0)
        self._role_manager.stop("replay")
        while "replay" in self._role_manager.closing and not self._hurried:
            self._role_manager.poll(TICK_SECONDS)

    def _promote_best(self) -> str:
        """The learner went on while those weights were evaluated. Its other state stays, for a resume."""
        path = self._folder.checkpoint("latest")
        best, latest = Checkpoint.read(self._folder.checkpoint("best")), Checkpoint.read(path)
        counters = replace(latest.counters, weights=best.counters.weights, score=best.counters.score)
        Checkpoint(counters, best.networks, latest.state).write(path)
        assert counters.score is not None
        return (
            f"it reached stop.score = {self._run.stop.score:g}: the weights of step {best.counters.updates:,} "
            f"scored {format_score(counters.score)} and are now latest"
        )

    def _end(self, state: State, reason: str) -> None:
        status = self._status
        status.state, status.reason = state, reason
        status.silent = {}
        if state != "failed":
            status.updates = self._saved_updates()
            if not status.updates:
                self._folder.log(NO_UPDATE_WARNING)
        summary = f"{status.env_steps:,} env steps, {status.updates:,} updates, {time.time() - self._origin:.0f} s"
        self._folder.log(f"Run {state} after {summary}: {reason}")
        self._publish_status(ended=True)

    def _publish_status(self, ended: bool = False) -> None:
        status = self._status
        status.seconds = time.time() - self._origin
        status.progress = min(1.0, self._run.stop.spent(status.seconds, status.env_steps, status.updates))
        status.pending = {} if ended else self._pending()
        self._folder.write_status(status, durable=ended)
        self._on_status(status)
        self._status_due = time.monotonic() + STATUS_SECONDS

    def _pending(self) -> dict[str, str]:
        heard = {report.name for report in self._status.actors}
        new = sorted(
            name for name in self._role_manager.running - heard - {*self._status.silent} if name.startswith("actor")
        )
        return dict.fromkeys(new, "it has not reported yet") | self._backend.pending()

    def _answer_status(self, call: Call, request: Status) -> None:
        call.reply(self._status)

    def _scale(self, call: Call, request: Scale) -> None:
        check_playable(self._experiment, request.actors)
        self._folder.write_config(replace(self._run, actors=replace(self._run.actors, count=request.actors)))
        self._folder.log(f"Scaling from {self._status.actors_wanted} to {request.actors} actors")
        self._folder.record_event("scale", self._status, actors=request.actors)
        self._status.actors_wanted = request.actors
        self._publish_status()
        call.reply({})

    def _stop(self, call: Call, request: Stop) -> None:
        if not self._stop_requests:
            self._stop_requests.append("STOP")
        call.reply({})
