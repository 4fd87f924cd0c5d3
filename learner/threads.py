"""`learner.threads = "auto"`: finds by trial how many threads make the most updates, on a machine that others share."""

from collections.abc import Generator
from typing import NamedTuple

from protocol.process.meters import idle_seconds, usable_cores

MEASURE_SECONDS = 0.5
MEASURED_UPDATES = 5  # at least
BUSY = 0.1  # a learner that waits less than this fraction of its time is what the run waits for
IDLE = 0.6  # of the cores that further threads would take, the fraction that must be idle
WORTHWHILE = 1.1  # the factor by which twice the threads must be faster
SLOWED = 0.7  # of its earlier rate, below which a learner with several threads tries fewer at once
FIRST_REST, LONGEST_REST = 8, 256  # measurements between trials. They double with each trial that changes nothing


class Load(NamedTuple):
    """One measurement."""

    updates: float  # per second
    waiting: float  # the fraction of its time that the learner waited for batches
    idle_cores: float
    compiling: bool  # a compiler needs a core, at a priority that would not get it one


def choices(most: int) -> Generator[int, Load, None]:
    """Yields a number of threads, up to `most`, and takes the load that was measured with it."""
    threads, rest = 1, FIRST_REST
    while True:
        before = yield threads
        if before.compiling:
            threads = min(threads, max(1, most // 2))
            continue
        chosen = threads
        if threads < most and before.waiting < BUSY and before.idle_cores > IDLE * threads:
            more = min(2 * threads, most)
            if (yield more).updates > WORTHWHILE * before.updates:
                chosen = more
        elif threads > 1:
            if WORTHWHILE * (yield threads // 2).updates > before.updates:
                chosen = threads // 2
        else:
            continue
        rest = min(2 * rest, LONGEST_REST) if chosen == threads else FIRST_REST
        threads = chosen
        for _ in range(rest):
            load = yield threads
            if load.compiling or (threads > 1 and load.updates < SLOWED * before.updates):
                break


class ThreadTuner:
    """Measures a learner for `choices`. Its host has at most `learners` learners."""

    def __init__(self, learners: int, now: float) -> None:
        self._choices = choices(max(1, usable_cores() // learners))
        self.threads = next(self._choices)
        self._start = (now, 0, 0.0, idle_seconds())

    def tune(self, now: float, updates: int, waited: float, compiling: bool) -> None:
        """Take the running totals of updates and of seconds waited, and change `threads` if that is due."""
        began, updates_before, waited_before, idle_before = self._start
        seconds, made = now - began, updates - updates_before
        if seconds >= MEASURE_SECONDS and made >= MEASURED_UPDATES:
            self._start = (now, updates, waited, idle := idle_seconds())
            load = Load(made / seconds, (waited - waited_before) / seconds, (idle - idle_before) / seconds, compiling)
            self.threads = self._choices.send(load)
