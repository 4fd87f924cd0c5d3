"""Turns Ctrl-C, SIGTERM and SIGHUP into stop requests, which a loop checks between its steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from protocol.process.lifecycle import PROGRESS


@contextmanager
def stop_requests() -> Iterator[list[str]]:
    """Yield a list to which each signal's name is appended. The third signal also raises KeyboardInterrupt.

    Outside the main thread the list stays empty, as Python delivers signals only there.
    """
    requests: list[str] = []

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGHUP and requests:
            return  # a closing terminal sends it twice, which is no request to hurry
        requests.append(signal.Signals(number).name)
        PROGRESS.stopping = True
        if len(requests) > 2:  # the loop may be stuck in the user's code
            raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requests
    finally:
        PROGRESS.stopping = False
        for number, handler in previous.items():
            signal.signal(number, handler)
