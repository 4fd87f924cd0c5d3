"""One run of a sweep, as a `repertory train` process that saves and ends when the sweep does, however that ends."""

import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from protocol.formats.files import keep_from_children
from protocol.formats.run_folder import NONE_IN_TOML
from protocol.secrets import redacted_text

CLOSING_SECONDS = 180  # a run that has not ended so long after it was told to stop is killed
# Holds further arguments of a run's command, as JSON. Other users can read a command line, but not this.
SECRET_ARGUMENTS = "REPERTORY_SECRET_ARGUMENTS"


class Child:
    """Runs `repertory ARGUMENTS`. It inherits the descriptor `lock`, and so holds that lock while it lives."""

    def __init__(self, arguments: Sequence[str], log: Path, lock: int, variables: Mapping[str, str]) -> None:
        self._log = log
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(lock), *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env=os.environ | variables,
                pass_fds=[lock],
                start_new_session=True,  # Ctrl-C reaches only the sweep, which passes it on
            )

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        """Ask the run to save and end. It sees the same closed pipe if the sweep is killed."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def error(self) -> str:
        """Why the ended process failed, in one line. Empty if it did not."""
        code = self._process.returncode
        if code < 0:
            return f"its process was ended by {signal.Signals(-code).name}"
        lines = self._log.read_text(errors="replace").strip().splitlines() or [f"its exit code was {code}"]
        return redacted_text(lines[-1].removeprefix("error: ")) if code else ""


def secret_variables(secrets: Mapping[str, Any]) -> dict[str, str]:
    """The environment variables that give these settings to a `Child`, as a sweep's files hold no secret."""
    return {SECRET_ARGUMENTS: json.dumps([f"--set={key}={_inline(value)}" for key, value in secrets.items()])}


def _inline(value: Any) -> str:
    """A value as TOML, on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(name)} = {_inline(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return _inline(NONE_IN_TOML) if value is None else tomli_w.dumps({"v": value}).removeprefix("v = ").strip()


def _stop_with_the_sweep(pipe: int) -> None:
    os.read(pipe, 1)  # the sweep never writes, so this returns when its end closes
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(CLOSING_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    keep_from_children(int(sys.argv.pop(1)))
    threading.Thread(target=_stop_with_the_sweep, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a user's code that reads its input must not wait on the pipe
    sys.argv[0] = "repertory"
    sys.argv += json.loads(os.environ.pop(SECRET_ARGUMENTS, "[]"))
    runpy.run_module("repertory", run_name="__main__")


if __name__ == "__main__":
    main()
