"""Applies `patience` inside a process: a call that hangs is interrupted, so that its environment can be rebuilt."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from types import FrameType

from protocol.errors import HangError
from protocol.process.lifecycle import BUILDING_PATIENCE_FACTOR, PROGRESS, outage_seconds, waiting_out_outages

CHECK_SECONDS = 0.5
# Simulators and test runners use SIGALRM and SIGUSR1. Hardly anything uses this one.
INTERRUPT = signal.SIGVTALRM
DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle")
SHOWN_FRAMES = 6


class Watchdog:
    """Logs where a watched block hangs, and raises a HangError there. A `patience` of 0 waits for ever.

    Python can raise only on the main thread, and only once native code returns to it. Otherwise the log is all.
    """

    def __init__(self, patience: float, log: Callable[[str], None]) -> None:
        self._patience = patience
        self._log = log
        self._thread = threading.get_ident()
        self._interrupts = threading.current_thread() is threading.main_thread()
        self._watched = ""  # the name of the role at work
        self._hang: tuple[int, str] | None = None  # the progress at which a hang was found, and its description
        self._closed = threading.Event()
        self._checker = threading.Thread(target=self._check, name="watchdog", daemon=True)
        if self._interrupts:
            self._callers_handler = signal.signal(INTERRUPT, self._raise)
        if patience:
            self._checker.start()

    def watch(self, name: str) -> None:
        """Say that the role `name` begins a piece of work, or with "" that none is under way."""
        PROGRESS.count += 1
        self._watched = name

    @contextmanager
    def watching(self, name: str) -> Iterator[None]:
        """Watch this block, and then whatever was watched before."""
        before = self._watched
        self.watch(name)
        try:
            yield
        finally:
            self.watch(before)

    def _check(self) -> None:
        progress = PROGRESS.count
        stalled = 0.0  # counted in checks, so that time in which the whole process stood still counts against no role
        while not self._closed.wait(CHECK_SECONDS):
            stalled += CHECK_SECONDS
            name = self._watched
            if progress != PROGRESS.count or not name:
                progress = PROGRESS.count
                stalled = 0.0
            elif stalled >= self._patience * (BUILDING_PATIENCE_FACTOR if PROGRESS.building else 1):
                self._interrupt(progress, f"{name} made no step in {stalled:.0f} s")
                stalled = 0.0

    def _interrupt(self, progress: int, symptom: str) -> None:
        frame = sys._current_frames()[self._thread]
        if _at_breakpoint(frame):
            return
        stack = "".join(traceback.format_stack(frame, SHOWN_FRAMES)).rstrip()
        description = f"{symptom}. If that is normal, raise the setting `patience`. It was at:\n{stack}"
        with suppress(OSError):
            self._log(f"Warning: {description}")
        if self._interrupts:
            self._hang = (progress, description)
            signal.pthread_kill(self._thread, INTERRUPT)

    def _raise(self, number: int, frame: object) -> None:
        hang, self._hang = self._hang, None
        if hang and hang[0] == PROGRESS.count:  # or the step has ended meanwhile
            raise HangError(hang[1])

    def close(self) -> None:
        self._closed.set()
        if self._patience:
            self._checker.join()
        if self._interrupts:
            signal.signal(INTERRUPT, self._callers_handler or signal.SIG_DFL)


@contextmanager
def patiently(name: str, patience: float, log: Callable[[str], None]) -> Iterator[set[str]]:
    """In this block, a hang costs an environment only its episode, and one that is out of reach is waited for.

    Yields as `waiting_out_outages` does. The block must count its steps in `PROGRESS`.
    """
    watchdog = Watchdog(patience, log)
    with closing(watchdog), watchdog.watching(name), waiting_out_outages(outage_seconds(patience)) as worked:
        yield worked


def _at_breakpoint(frame: FrameType) -> bool:
    """Whether a debugger holds the role. One that started the whole program is on the stack too, but further out."""
    for inner, _ in traceback.walk_stack(frame):
        module = inner.f_globals.get("__name__", "")
        if module.partition(".")[0] in DEBUGGERS:
            return True
        if module == "deploy.serial_backend":
            break
    return False
