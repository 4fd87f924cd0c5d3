"""The Ray actor that hosts a role."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from deploy.crew import Ended, Post
from protocol.errors import InputError, PeerLostError
from protocol.role import YOUNG_OBJECTS, Role

WAIT_SECONDS = 0.05
BACKGROUND_NICENESS = 10
MAX_LOG_BYTES = 2 * 2**20


@dataclass(frozen=True)
class Surroundings:
    """What the user's code would find in the supervisor's process, and Ray's workers lack."""

    folder: str
    home: str | None
    import_path: list[str]

    @staticmethod
    def here() -> "Surroundings":
        return Surroundings(
            str(Path.cwd()), os.environ.get("HOME"), [str(Path(entry).absolute()) for entry in sys.path]
        )

    def restore(self) -> None:
        os.chdir(self.folder)
        os.environ.pop("HOME", None)
        if self.home is not None:
            os.environ["HOME"] = self.home
        # Last, so that a learner.py of the user's cannot take the place of our package.
        sys.path += [entry for entry in self.import_path if entry not in sys.path]


class Worker:
    """`run` takes one of its two threads, and the other answers."""

    def __init__(self, post: Post, surroundings: Surroundings, log: Path) -> None:
        self._post, self._log = post, log
        self._stopped_life = -1
        surroundings.restore()
        gc.set_threshold(YOUNG_OBJECTS)
        for thread in psutil.Process().threads() if post.background else ():  # Linux keeps a niceness for each
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, thread.id, BACKGROUND_NICENESS)
        for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ[variable] = str(post.threads)
        with log.open("ab") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)

    def ready(self) -> None:
        """Returns once the process is up."""

    def stop(self, life: int) -> None:
        self._stopped_life = life

    def run(self, make: Callable[[], Role], life: int) -> Ended:
        print(f"{time.strftime('%H:%M:%S')} {self._post.name} starts in process {os.getpid()}", flush=True)
        began = None
        try:
            role = make()
            began = trimmed = time.monotonic()
            while self._stopped_life < life and role.step(WAIT_SECONDS):
                if time.monotonic() > trimmed + 0.5:
                    trimmed = time.monotonic()
                    self._trim_log()
            role.close()
        except Exception as error:
            traceback.print_exc()
            if isinstance(error, PeerLostError):
                time.sleep(1.0)  # so that the peer's own error, the cause, is the one that the supervisor reports
            return failure(self._post.name, error, time.monotonic() - began if began else 0.0)
        finally:
            sys.stdout.flush()
            self._trim_log()
        return Ended(self._post.name)

    def _trim_log(self) -> None:
        """In place, as libraries hold the descriptor. The end of what is cut stays in NAME.log.1."""
        if self._log.exists() and self._log.stat().st_size > MAX_LOG_BYTES:
            with self._log.open("rb+") as file:
                file.seek(-MAX_LOG_BYTES, os.SEEK_END)
                self._log.with_suffix(".log.1").write_bytes(file.read(MAX_LOG_BYTES))
                file.truncate(0)


def failure(name: str, error: Exception, seconds: float) -> Ended:
    if isinstance(error, InputError):
        return Ended(name, str(error), seconds, refused=True)
    if isinstance(error, PeerLostError):
        return Ended(name, str(error), seconds, died=True)
    return Ended(name, "".join(traceback.format_exception(error)).rstrip(), seconds)
