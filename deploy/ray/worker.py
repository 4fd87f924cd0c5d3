"""The Ray actor that hosts a role."""

import errno
import gc
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from deploy.backend import Ended, RoleSpec
from deploy.profiling import Profiled
from deploy.ray import role_log
from protocol.errors import InputError, PeerLostError, StorageError, exit_as_error
from protocol.role import YOUNG_OBJECTS, Role

WAIT_SECONDS = 0.05
BACKGROUND_NICENESS = 10


@dataclass(frozen=True)
class Surroundings:
    """What the user's code would find in the supervisor's process, and Ray's workers lack."""

    node: str
    folder: str
    home: str | None
    import_path: list[str]

    @staticmethod
    def here(node: str) -> "Surroundings":
        import_path = [str(Path(entry).absolute()) for entry in sys.path]
        return Surroundings(node, str(Path.cwd()), os.environ.get("HOME"), import_path)

    def restore(self, same_node: bool) -> None:
        if same_node:
            os.chdir(self.folder)
            os.environ.pop("HOME", None)
            if self.home is not None:
                os.environ["HOME"] = self.home
        # Last, so that a learner.py of the user's cannot take the place of our package.
        sys.path += [entry for entry in self.import_path if entry not in sys.path]


class HealthReport(NamedTuple):
    steps: int  # 0 while the role is being built
    printed: bytes  # since the last pulse, if the run's folder is on another host
    pid: int | None  # if it is on the supervisor's host


class Worker:
    """`run` takes one of its two threads, and the other answers."""

    def __init__(self, spec: RoleSpec, surroundings: Surroundings, log: Path) -> None:
        import ray

        self._spec, self._stopped_incarnation, self._steps = spec, -1, 0
        self._at_home = ray.get_runtime_context().get_node_id() == surroundings.node
        surroundings.restore(self._at_home)
        gc.set_threshold(YOUNG_OBJECTS)
        if spec.background and not spec.awaited:
            _give_way()
        for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ[variable] = str(spec.threads)
        self._log = log if self._at_home else role_log.nameless()
        role_log.capture_output(self._log)

    def health_check(self) -> HealthReport:
        if not self._at_home:
            return HealthReport(self._steps, role_log.take(self._log), None)
        with suppress(OSError):
            role_log.trim(self._log)
        return HealthReport(self._steps, b"", os.getpid())

    def stop(self, incarnation: int) -> None:
        self._stopped_incarnation = incarnation

    def run(self, make: Callable[[], Role], incarnation: int) -> Ended:
        name, host, began, self._steps = self._spec.name, socket.gethostname(), None, 0
        try:
            print(f"{time.strftime('%H:%M:%S')} {name} starts on {host} in process {os.getpid()}", flush=True)
            with exit_as_error():
                role = Profiled(make(), self._spec.profiled)
                if self._spec.background:
                    _give_way()
                began, self._steps = time.monotonic(), 1
                while self._stopped_incarnation < incarnation and role.step(WAIT_SECONDS):
                    self._steps += 1
                return Ended(name, profile=role.close())
        except Exception as error:
            with suppress(OSError):  # the disk may be full
                traceback.print_exc()
            if isinstance(error, PeerLostError):
                time.sleep(1.0)  # so that the peer's own error, the cause, is the one that the supervisor reports
            return failure(name, error, time.monotonic() - began if began else 0.0, host)
        finally:
            with suppress(OSError):
                sys.stdout.flush()
                if self._at_home:
                    role_log.trim(self._log)


def _give_way() -> None:
    for thread in psutil.Process().threads():  # Linux keeps a niceness for each
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread.id, BACKGROUND_NICENESS)


def failure(name: str, error: Exception, seconds: float, host: str) -> Ended:
    if isinstance(error, InputError):
        return Ended(name, str(error), seconds, "refused", host)
    if isinstance(error, PeerLostError):
        return Ended(name, str(error), seconds, "died", host)
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) and not name.startswith("actor")
    if full or isinstance(error, StorageError):
        return Ended(name, str(error), seconds, "cannot write", host)
    return Ended(name, "".join(traceback.format_exception(error)).rstrip(), seconds, "raised", host)
