"""The reaper: a small process that kills Ray's processes and removes its folder, however the supervisor ends.

Without it, Ray's agents outlive a killed driver by a minute, and Ray's temporary folder stays for good.
"""

import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def reaper(folder: Path) -> Iterator[Callable[[], None]]:
    """Start a reaper for `folder`. Yields `adopt`, which hands it every process that the caller has started since."""
    command = [sys.executable, "-P", __file__, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as process:
        earlier = set(psutil.Process().children(recursive=True))

        def adopt() -> None:
            started = set(psutil.Process().children(recursive=True)) - earlier
            print(*(child.pid for child in started), file=process.stdin, flush=True)

        yield adopt


def _clear_up(folder: str) -> None:
    adopted = []
    for line in sys.stdin:  # until the supervisor closes the pipe, or dies
        for pid in line.split():
            with suppress(psutil.NoSuchProcess):
                adopted.append(psutil.Process(int(pid)))
    for process in adopted:
        with suppress(psutil.NoSuchProcess):
            process.kill()  # psutil checks that the id has not passed to another process
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    # Slurm and systemd end a job by signalling all its processes, and this one must outlast the others.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _clear_up(sys.argv[1])
