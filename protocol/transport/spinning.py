"""Polling for an answer without sleeping, since waking an idle core takes longer than a nearby server does."""

import os
import time
from collections.abc import Callable

SPIN_SECONDS = 0.001
MAX_SKIPPED_WAITS = 255


class Spinner:
    """Polls at the start of a wait. It backs off exponentially while answers come too late for that.

    They do from a distant server, and on a busy machine, where a process that polls loses its turn to the others.
    """

    def __init__(self) -> None:
        self._back_off = 0  # how many waits the last failure made it skip
        self._to_skip = 0

    def spin(self, poll: Callable[[], object], done: Callable[[], bool]) -> None:
        """Call `poll` until `done()`, for at most SPIN_SECONDS."""
        if done():
            return
        if self._to_skip:
            self._to_skip -= 1
            return
        deadline = time.monotonic() + SPIN_SECONDS
        while not done():
            os.sched_yield()  # ZeroMQ's thread, or the server, may need this core
            poll()
            if time.monotonic() > deadline:
                self._to_skip = self._back_off = min(2 * self._back_off + 1, MAX_SKIPPED_WAITS)
                return
        self._back_off //= 2
