"""Does a piece of work in a forked process, so that neither its crash nor its hang can cost the run."""

import gc
import os
import resource
import select
import signal
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NoReturn

import torch

from protocol.secrets import redacted_text

_STEP = b"."
_END = b"!"  # followed by the error, or by a zero byte
MAX_ERROR_BYTES = 500
CLOSING_SECONDS = 2.0


def forked(
    work: Callable[[], Generator[bool, None, None]], patience: float, limit: float
) -> Generator[bool, None, str]:
    """Yields False after each step of `work`, and returns why it failed, or "".

    It is killed if one step takes `patience` seconds, or if all of them are awaited for `limit` seconds.
    """
    reader, writer = os.pipe()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # it needs no other thread
            child = os.fork()
        if not child:
            _work_and_exit(work, reader, writer)
    except OSError as error:
        os.close(reader)
        return f"its process could not start: {error}"
    finally:
        os.close(writer)
    poll = select.poll()
    poll.register(reader)
    try:
        while True:
            began = time.monotonic()
            if limit <= 0 or not poll.poll(1000 * min(patience, limit)):
                return "it took too long"
            limit -= time.monotonic() - began
            word = os.read(reader, 1)
            if word == _STEP:
                yield False
            elif word == _END:
                return os.read(reader, MAX_ERROR_BYTES).decode(errors="replace").rstrip("\0")
            else:
                return "its process crashed, as a renderer may that finds no display"
    finally:
        os.close(reader)
        _end(child)


def _end(child: int) -> None:
    """A child that is still at work finds the pipe closed, and has a moment to close its environment."""
    deadline = time.monotonic() + CLOSING_SECONDS
    while not os.waitpid(child, os.WNOHANG)[0]:
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            return
        time.sleep(0.01)


def _work_and_exit(work: Callable[[], Generator[bool, None, None]], reader: int, pipe: int) -> NoReturn:
    try:
        os.close(reader)  # so that the next write fails if the parent has died
        gc.freeze()  # the parent's garbage may hold sockets, or environments, which are not this process's to close
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGABRT, signal.SIGSEGV):
            signal.signal(number, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the parent reports a failure, in one line
        torch.set_num_threads(1)  # the parent's pool of threads is not here
        with closing(work()) as steps:
            for _ in steps:
                os.write(pipe, _STEP)
        os.write(pipe, _END + b"\0")
    except BaseException as error:
        os.write(
            pipe, _END + redacted_text(f"{type(error).__name__}: {error}").encode(errors="replace")[:MAX_ERROR_BYTES]
        )
    finally:
        os._exit(0)
