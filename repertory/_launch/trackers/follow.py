"""Entry point of a tracker's process. It passes on new rows of metrics.jsonl until its standard input is closed."""

import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import msgspec

from protocol.formats.metrics import decode_metrics
from protocol.formats.run_folder import RunFolder, Tail
from protocol.process.variables import with_variables
from protocol.secrets import redacted, redacted_text
from repertory._launch.stored_run import open_run
from repertory._launch.trackers.processes import CLOSE_SECONDS, find_tracker, trackers_of

POLL_SECONDS = 0.5
NICENESS = 10  # as the actors', so that the learner keeps its core


def main(arguments: str) -> int:
    """`arguments` is the JSON list that `processes._start` encodes. Returns the exit code."""
    path, position, index, import_path = msgspec.json.decode(arguments)
    sys.path += [entry for entry in import_path if entry not in sys.path]
    os.nice(NICENESS)
    run_ended = threading.Event()
    threading.Thread(target=_await_end, args=(os.dup(0), run_ended), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a tracker that asks for a login gets no answer, at once
    folder = RunFolder(Path(path))
    settings = open_run(folder.path).settings()
    named = trackers_of(settings)[index]
    failures = 0

    def report() -> None:
        nonlocal failures
        failures += 1
        if failures == 1:
            print(redacted_text(traceback.format_exc()), end="", file=sys.stderr)
            cause = traceback.format_exception_only(sys.exception())[0].splitlines()[0]
            folder.log(f"Warning: tracker {named.name} failed, which does not affect the run: {cause}")

    try:
        tracker = find_tracker(named)(folder.path, redacted(_plain(settings)), **with_variables(named.kwargs))
        metrics = Tail(folder.metrics, position)
        ended = False
        while not ended:
            ended = run_ended.wait(POLL_SECONDS)
            for row in decode_metrics(metrics.lines()):
                try:
                    tracker.log(row)
                except Exception:  # the service may be back for the next row
                    report()
        tracker.close(_plain(folder.status()))
    except Exception:
        report()
    return 1 if failures else 0


def _plain(value: msgspec.Struct) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def _await_end(pipe: int, run_ended: threading.Event) -> None:
    """The pipe closes when the run ends, or its supervisor dies. In that case nobody else ends a stalled tracker."""
    os.read(pipe, 1)
    run_ended.set()
    time.sleep(CLOSE_SECONDS + 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
