"""The process that mirrors a live run. Being a process of its own, it stalls nothing, whatever its store does."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from protocol.errors import InputError, redact_tracebacks
from protocol.formats.run_folder import RunFolder
from protocol.secrets import redacted_text
from repertory._mirror.mirror import Mirror
from repertory._mirror.writer import TakenOverError, Writer

COPY_SECONDS = 10.0
# A run that has ended waits for its last copy, until the store has taken nothing for this long.
CLOSE_SECONDS = 20.0
TAKEN_OVER = 3  # the process's exit code


class Mirroring:
    """The supervisor's handle on that process."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._start()

    def _start(self) -> None:
        """Start it in a session of its own: Ctrl-C is for the run, whose last checkpoint it must still copy."""
        self._started = time.monotonic()
        self._folder.logs.mkdir(exist_ok=True)
        with (self._folder.logs / "mirror.log").open("ab") as log:
            arguments = [sys.executable, "-P", "-m", __name__, str(self._folder.path)]
            self._process = subprocess.Popen(
                arguments, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )

    def taken_over(self) -> bool:
        """Whether another head has the mirror now. A process that has died is started again."""
        code = self._process.poll()
        if code not in (None, TAKEN_OVER) and time.monotonic() > self._started + COPY_SECONDS:
            self._folder.log(f"Warning: the mirror's process ended with exit code {code}. See logs/mirror.log")
            self._process.communicate()
            self._start()
        return code == TAKEN_OVER

    def close(self) -> None:
        """Wait for the last copy, or for Ctrl-C."""
        if self._process.poll() not in (None, TAKEN_OVER):
            self._start()
        try:
            self._process.communicate(b"\n")
        except KeyboardInterrupt:
            self._process.kill()
        if self._process.wait() not in (0, TAKEN_OVER):
            line = "Warning: the mirror lacks the run's end. `repertory train --resume` copies it, with the same --out"
            with suppress(OSError):
                self._folder.log(line)
                print(line, file=sys.stderr)


class _Copier:
    """Makes copy after copy. A failure is noted for `status`, and the next copy tries again."""

    def __init__(self, folder: RunFolder) -> None:
        record = folder.mirror_record()
        if record is None:
            raise InputError(f"{folder.path} has no mirror any more")
        self._folder = folder
        self._record = record
        self.writer = Writer(folder, Mirror(record.url), record)
        self.ending = threading.Event()

    def run(self) -> None:
        """End the process once the last copy is made, or another head has the mirror."""
        while True:
            began = time.monotonic()
            last = self.ending.is_set()
            if self._copy(last) and last:
                os._exit(0)
            if last:
                time.sleep(1)
            else:
                self.ending.wait(began + COPY_SECONDS - time.monotonic())

    def _copy(self, last: bool) -> bool:
        had_problem = bool(self._record.problem)
        try:
            self.writer.copy(closed=last)
        except TakenOverError as error:
            self._note(str(error), f"Stopping, as {error}")
            os._exit(TAKEN_OVER)
        except Exception as error:  # even a config.toml that is being edited must not end the mirror
            problem = redacted_text(str(error) or repr(error))
            self._note(problem, "" if had_problem else f"Warning: the mirror is falling behind: {problem}")
            return False
        if had_problem:
            self._note("", "The mirror is up to date again")
        return True

    def _note(self, problem: str, line: str) -> None:
        self._record.problem = problem
        with suppress(OSError):  # the disk may be full
            self._folder.write_mirror_record(self._record)
            if line:
                self._folder.log(line)


def main(path: str) -> None:
    """Copy until a line arrives on standard input, and then once more."""
    # Slurm and systemd end a job by signalling all its processes, and this one must outlast the others.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with suppress(ValueError, OSError):  # a copy holds all its files open
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    copier = _Copier(RunFolder(Path(path)))
    threading.Thread(target=copier.run, daemon=True).start()
    # Without a line the supervisor has died, and the folder may belong to the next launch already.
    if sys.stdin.readline():
        ended = time.monotonic()
        copier.ending.set()
        while time.monotonic() < max(ended, copier.writer.progressed) + CLOSE_SECONDS:
            time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    redact_tracebacks()
    main(sys.argv[1])
