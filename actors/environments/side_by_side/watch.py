"""Finds out in a trial whether an environment mostly waits, so that `actors.concurrent = "auto"` can decide."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from actors.environments.side_by_side.shared_state import SharedState
from protocol.formats.spaces import Spaces
from protocol.settings import EnvSettings

# Below these, the messages to and from a process cost more than waiting side by side saves.
SLOW_STEP_SECONDS = 0.001
SLOW_RESET_SECONDS = 0.25
OUTLIERS = 1  # steps that may have paid for a start
SCHEDULER = Path("/proc/thread-self/schedstat")


class Timing(NamedTuple):
    """The seconds of one call."""

    waited: float
    computed: float


def _seconds_without_a_core() -> float:
    """How long this thread has been ready to run while others did, where the system tells. That is no waiting."""
    return int(SCHEDULER.read_bytes().split()[1]) / 1e9 if SCHEDULER.exists() else 0.0


@contextmanager
def _timing(calls: list[Timing]) -> Iterator[None]:
    queued, used, began = _seconds_without_a_core(), time.process_time(), time.perf_counter()
    yield
    seconds, computed = time.perf_counter() - began, time.process_time() - used
    calls.append(Timing(seconds - computed - (_seconds_without_a_core() - queued), computed))


class Watch:
    """Times the steps and resets of one copy, and looks for `SharedState`. Make it before the copy is built."""

    def __init__(self, settings: EnvSettings) -> None:
        self._shared = SharedState(settings)
        self._steps: list[Timing] = []
        self._resets: list[Timing] = []

    def step(self) -> AbstractContextManager[None]:
        return _timing(self._steps)

    def reset(self) -> AbstractContextManager[None]:
        if not self._resets:
            self._shared.look()
        return _timing(self._resets)

    def noted_in(self, spaces: Spaces) -> Spaces:
        """`spaces`, with what the trial has shown."""
        if not (self._steps_wait() or self._reset_waits()):
            return spaces
        self._shared.look()
        return replace(spaces, waits=True, shared=self._shared.changed)

    @property
    def needs_second_reset(self) -> bool:
        """Whether only the first reset has waited, which may have started a simulator."""
        return len(self._resets) == 1 and self._reset_waits() and not self._steps_wait()

    def _steps_wait(self) -> bool:
        usual = sorted(self._steps)[:-OUTLIERS]
        waited = sum(step.waited for step in usual)
        return waited > max(SLOW_STEP_SECONDS * len(usual), sum(step.computed for step in usual))

    def _reset_waits(self) -> bool:
        return any(reset.waited > max(SLOW_RESET_SECONDS, reset.computed) for reset in self._resets[-1:])
