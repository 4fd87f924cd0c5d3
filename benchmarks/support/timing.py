"""Timing that all compared libraries share. It needs only the standard library, so that peers can import it."""

import json
import os
import time
from collections.abc import Callable

SECONDS = 2.0
MARK = "figures:"


def rate(work: Callable[[], float], seconds: float = SECONDS) -> float:
    """Units of work per second, where each call of `work` returns the units that it did.

    One call, and then a quarter of `seconds`, are an untimed warm-up.
    """
    work()
    for duration in (seconds / 4, seconds):
        began, done = time.monotonic(), 0.0
        while time.monotonic() < began + duration:
            done += work()
    return done / (time.monotonic() - began)


def use_one_core() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def report(figures: dict[str, float]) -> None:
    """Print the figures in the form that compare.py reads."""
    print(f"\n{MARK}{json.dumps(figures)}", flush=True)
