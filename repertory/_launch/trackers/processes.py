"""Finds the trackers that `trackers` names, and keeps a process for each while the run lasts."""

import importlib.util
import inspect
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from protocol.errors import InputError, unknown
from protocol.formats.run_folder import RunFolder
from protocol.process.users_modules import find_class
from protocol.settings import Settings, Tracker

# Each built-in tracker's name is also that of the package, and of the extra, that it needs.
TRACKERS = {"wandb": "repertory._launch.trackers.weights_and_biases:WeightsAndBiases"}
# How long after the run's end the trackers may take to send the rest.
CLOSE_SECONDS = 20.0


def find_tracker(tracker: Tracker) -> type[Any]:
    """Import a tracker's class, and refuse it if it lacks a method or does not take its `kwargs`."""
    if tracker.name in TRACKERS:
        if not importlib.util.find_spec(tracker.name):
            raise InputError(f"the tracker {tracker.name} needs its extra: pip install '.[{tracker.name}]'")
    elif ":" not in tracker.name:
        raise InputError(f"{unknown('tracker', tracker.name, TRACKERS)} (name your own as module:Class)")
    elif str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    kind = find_class(TRACKERS.get(tracker.name, tracker.name), object, "tracker")
    for method in ("log", "close"):
        if not hasattr(kind, method):
            raise InputError(f"tracker {tracker.name!r} has no method `{method}`")
    try:
        inspect.signature(kind).bind("run", "settings", **tracker.kwargs)
    except TypeError as error:
        raise InputError(f"tracker {tracker.name!r} is built from (run, settings, **kwargs): {error}") from None
    return kind


def trackers_of(settings: Settings) -> list[Tracker]:
    return [Tracker(name=one) if isinstance(one, str) else one for one in settings.trackers]


def check_trackers(settings: Settings) -> None:
    for tracker in trackers_of(settings):
        find_tracker(tracker)


@contextmanager
def tracking(settings: Settings, folder: RunFolder) -> Iterator[None]:
    """Have the trackers follow the rows that metrics.jsonl gains during the block. What goes wrong is only logged."""
    processes = []
    try:
        for tracker in trackers_of(settings):
            try:
                processes.append((tracker, _start(tracker, settings, folder)))
            except OSError as error:
                folder.log(f"Warning: tracker {tracker.name} could not start, and the run goes on without it: {error}")
        yield
    finally:
        for _, process in processes:
            assert process.stdin is not None
            with suppress(BrokenPipeError):
                process.stdin.close()
        deadline = time.monotonic() + CLOSE_SECONDS
        for tracker, process in processes:
            if problem := _end(process, deadline):
                with suppress(OSError):
                    folder.log(f"Warning: tracker {tracker.name} {problem}. See logs/trackers.log")


def _start(tracker: Tracker, settings: Settings, folder: RunFolder) -> "subprocess.Popen[bytes]":
    """Start `follow`, in a session of its own: Ctrl-C is for the run, whose last rows the tracker must still get."""
    position = folder.metrics.stat().st_size if folder.metrics.exists() else 0
    import_path = [str(Path(entry).absolute()) for entry in sys.path]
    arguments = [str(folder.path), position, trackers_of(settings).index(tracker), import_path]
    folder.logs.mkdir(exist_ok=True)
    with (folder.logs / "trackers.log").open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "repertory._launch.trackers.follow", msgspec.json.encode(arguments)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _end(process: "subprocess.Popen[bytes]", deadline: float) -> str:
    """Wait for a tracker's process until `deadline`, or Ctrl-C, and then kill it. Returns what went wrong, or ""."""
    try:
        code = process.wait(max(0.0, deadline - time.monotonic()))
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return "had not finished when the run ended, and may lack the last rows"
    return f"ended with exit code {code}, and may lack rows" if code else ""
