"""The Ray actor that hosts a role."""

import errno
import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import psutil

from actors.environments.ids import unpack_given
from deploy.backend import Ended, RoleSpec
from deploy.profiling import Profiled
from deploy.ray import role_log
from deploy.ray.health import HEALTH_CHECK_SECONDS, HealthReport
from deploy.role_kinds import RoleId
from protocol.errors import InputError, PeerLostError, StorageError, exit_as_error, redacted_traceback
from protocol.process import variables
from protocol.process.global_random import seed_global_generators
from protocol.process.kept import keeping_open
from protocol.process.lifecycle import PROGRESS, building, closing_leftovers, waiting_out_outages
from protocol.process.role import YOUNG_OBJECTS, Role
from protocol.process.watchdog import patiently
from protocol.secrets import redacted_text
from protocol.transport.access import Access
from protocol.transport.link import Link
from protocol.transport.routing import open_link

WAIT_SECONDS = 0.05
LOW_PRIORITY_NICENESS = 10


@dataclass(frozen=True)
class ProcessEnvironment:
    """The supervisor's current folder, home and import path. User code expects them, and Ray's workers lack them."""

    node: str  # the id of the supervisor's Ray node
    folder: str
    home: str | None
    import_path: list[str]
    variables: dict[str, str]  # those that the run's settings name

    @staticmethod
    def capture(node: str) -> "ProcessEnvironment":
        import_path = [str(Path(entry).absolute()) for entry in sys.path]
        return ProcessEnvironment(node, str(Path.cwd()), os.environ.get("HOME"), import_path, dict(variables.READ))

    def restore(self, same_node: bool) -> None:
        os.environ.update(self.variables)
        if same_node:
            os.chdir(self.folder)
            os.environ.pop("HOME", None)
            if self.home is not None:
                os.environ["HOME"] = self.home
        # Last, so that a learner.py of the user's cannot take the place of our package.
        sys.path += [entry for entry in self.import_path if entry not in sys.path]


class Worker:
    """Hosts one role on the main thread, which signal handlers and many simulators need.

    A second thread reports to the run's `HealthBoard`, and learns there when the role is to stop.
    """

    def __init__(self, spec: RoleSpec, environment: ProcessEnvironment, log: Path) -> None:
        import ray

        self._spec = spec
        self._ticket: int | None = None  # of the role's current start
        self._stopped_ticket: int | None = None
        self._built = False
        self._node: str = ray.get_runtime_context().get_node_id()
        self._on_supervisors_node = self._node == environment.node
        environment.restore(self._on_supervisors_node)
        gc.set_threshold(YOUNG_OBJECTS)
        if spec.low_priority and not spec.awaited:
            _lower_priority()
        for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ[variable] = str(spec.threads)
        # By default a thread spins for milliseconds at a barrier, on the core that the one it waits for may need.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
        if spec.group_size > 1 and not (spec.gpus or self._on_supervisors_node):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the first learner uses no GPU, and all need one kind of device
        self._log = log if self._on_supervisors_node else role_log.anonymous_file()
        role_log.capture_output(self._log)

    def prepare(self, board: Any, ticket: int) -> tuple[str, int]:
        """Start the health reports for a new start of the role. Returns the id of its node, and its pid."""
        self._ticket = ticket
        self._built = False
        threading.Thread(target=self._report_health, args=(board, ticket), name="health", daemon=True).start()
        return self._node, os.getpid()

    def _report_health(self, board: Any, ticket: int) -> None:
        import ray

        while self._ticket == ticket:
            report = HealthReport(PROGRESS.count, not self._built or PROGRESS.building > 0, self._take_output())
            with suppress(ray.exceptions.RayError):  # the board is restarting, or out of reach
                if not ray.get(board.report.remote(ticket, report)):
                    continue  # the board has waited until the next report is due
                self._stopped_ticket = ticket
            time.sleep(HEALTH_CHECK_SECONDS)

    def _take_output(self) -> bytes:
        """Bound the role's log. Returns its new output if the supervisor has to write that, from another host."""
        with suppress(OSError):
            if not self._on_supervisors_node:
                return role_log.take(self._log)
            role_log.trim(self._log)
        return b""

    def run(self, pickled_make: bytes, seed: np.random.SeedSequence, given: bytes | None) -> Ended:
        """Build the role and step it until it finishes, is stopped or raises. `given` is from `pack_given`.

        The role's constructor comes pickled. If Ray unpickled it, and so imported torch, Ray would hold a lock
        meanwhile that the health reports need.
        """
        role_id = self._spec.role
        host = socket.gethostname()
        began = None
        worked: set[str] = set()
        # Ray's handler raises SystemExit on this thread, which would pass for a `sys.exit` in the user's code.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            print(f"{time.strftime('%H:%M:%S')} {role_id.name} starts on {host} in process {os.getpid()}", flush=True)
            patience = self._spec.patience
            # A role that does not wait for its environment is restarted instead.
            waiting = waiting_out_outages(0.0) if patience is None else patiently(role_id.name, patience, print)
            with exit_as_error(), waiting as worked, closing_leftovers(), keeping_open():
                with building():
                    if given:
                        unpack_given(given)
                    make: Callable[[], Role] = cloudpickle.loads(pickled_make)
                    seed_global_generators(seed)
                    role = Profiled(make(), self._spec.profiled)
                if self._spec.low_priority:
                    _lower_priority()
                began = time.monotonic()
                self._built = True
                while self._stopped_ticket != self._ticket and role.step(WAIT_SECONDS):
                    PROGRESS.count += 1
                return Ended(role_id, profile=role.close())
        except Exception as error:
            with suppress(OSError):  # the disk may be full
                print(redacted_text(traceback.format_exc()), end="", file=sys.stderr)
            if isinstance(error, PeerLostError):
                time.sleep(1.0)  # so that the peer's own error, the cause, is the one that the supervisor reports
            seconds = time.monotonic() - began if began else 0.0
            return replace(failure(role_id, error, seconds, host), played=bool(worked))
        finally:
            self._ticket = None
            with suppress(OSError):
                sys.stdout.flush()
                if self._on_supervisors_node:
                    role_log.trim(self._log)


def open_relayed_link(access: Access) -> Link:
    """In a worker: open a link to replay that fetches weights from the relay on the worker's own node."""
    import ray

    return open_link(access, relay=ray.get_runtime_context().get_node_id())


def _lower_priority() -> None:
    for thread in psutil.Process().threads():  # Linux keeps a niceness for each thread
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread.id, LOW_PRIORITY_NICENESS)


def failure(role: RoleId, error: Exception, seconds: float, host: str) -> Ended:
    """Classify a role's exception, which decides whether the role is restarted."""
    if isinstance(error, InputError):
        return Ended(role, str(error), seconds, "refused", host)
    if isinstance(error, PeerLostError):
        return Ended(role, str(error), seconds, "died", host)
    disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    if (disk_full and role.rules.beside_run_folder) or isinstance(error, StorageError):
        return Ended(role, str(error), seconds, "cannot write", host)
    return Ended(role, redacted_traceback(error), seconds, "raised", host)
