"""The videos that a run records of itself: `episode.gif`, which its report shows, and those in `videos/`.

None can fail the run. An environment's renderer is only ever called in a process of its own.
"""

import gc
import math
import os
import resource
import select
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch

from actors.environments.registry import is_simulator
from actors.evaluation.play import Work
from actors.evaluation.scoring import Mode, Seed, exploring
from actors.evaluation.video import Recording, write_video
from protocol.interfaces.task_names import task_key
from protocol.process.kept import close_kept
from protocol.process.role import RoleContext
from protocol.secrets import redacted_text

REFRESH_SECONDS = 60.0  # between versions of episode.gif, while the run trains
# Playing one more episode for episode.gif takes a few seconds, which a shorter run than this would feel.
RENDER_AFTER_SECONDS = 30.0
RENDER_SECONDS = 10.0  # the most that it may take
RENDER_STEPS = 300
STEP_SECONDS = 600.0  # the most that one step of any video may take
CLOSING_SECONDS = 2.0
# What a forked process tells its parent.
_STEP = b"."
_END = b"!"  # followed by the error, or by a zero byte
MAX_ERROR_BYTES = 500


class RunVideos:
    """There is one mode for each task. Their networks hold the weights that the evaluator has just scored."""

    def __init__(self, modes: Sequence[Mode], role_context: RoleContext) -> None:
        self._modes = modes
        self._role_context = role_context
        self._folder = role_context.folder
        # Below the run's patience, or the evaluator would seem to hang.
        self._patience = min(modes[0].run.patience / 2 or math.inf, STEP_SECONDS)
        self._refreshed = role_context.seconds
        self._undrawn: tuple[Callable[[], Recording], int] | None = None  # with its count of updates
        self._failed: set[str] = set()  # tasks

    def record_each_task(self, updates: int, seed: Seed) -> Iterator[bool]:
        """Play an episode of each task for `videos/`. The caller must have closed its own environments."""
        for mode in self._modes:
            name = f"step-{updates}-{task_key(mode.task.name)}" if len(self._modes) > 1 else f"step-{updates}"
            path = self._folder.videos / f"{name}.gif"
            yield from self._record(mode, updates, seed.spawn(1)[0], path)

    def note(self, watched: Callable[[], Recording] | None, updates: int) -> None:
        """Keep an episode of the newest evaluation, and draw it if episode.gif is due."""
        if watched:
            self._undrawn = (watched, updates)
        if self._role_context.seconds - self._refreshed > REFRESH_SECONDS:
            self.draw()

    def draw(self) -> None:
        """Write the episode that was noted last as episode.gif, unless that has been done."""
        if not self._undrawn:
            return
        (watched, updates), self._undrawn = self._undrawn, None
        self._refreshed = self._role_context.seconds
        try:
            write_video(_dated(watched(), updates), self._folder.episode)
        except Exception as error:  # an observation may be of any shape, and the disk may be full
            with suppress(OSError):
                self._folder.log(f"Warning: episode.gif could not be drawn: {error}")

    def render_last(self, updates: int) -> None:
        """Play one more episode for episode.gif, where that harms nothing. The caller's environments must be closed.

        It does not yield, as the course of a serial run must not depend on the time.
        """
        mode = self._modes[0]
        if mode.task.game or (self._role_context.seconds > RENDER_AFTER_SECONDS and is_simulator(mode.run.env)):
            limit = min(RENDER_SECONDS, self._patience)
            for _ in self._record(mode, updates, Seed(0), self._folder.episode, limit):
                pass

    def _record(self, mode: Mode, updates: int, seed: Seed, path: Path, limit: float = math.inf) -> Iterator[bool]:
        task = mode.task.name
        asked_for = limit == math.inf

        def work() -> Work[None]:
            explore = exploring(updates) if self._folder.samples_better(updates, task) else None
            recording = yield from mode.record(seed, explore, 0 if asked_for else RENDER_STEPS)
            path.parent.mkdir(exist_ok=True)
            write_video(_dated(recording, updates), path)

        if task in self._failed or mode.task.outside:
            return
        if mode.run.env.instances:
            close_kept()
        if problem := (yield from forked(work, self._patience, limit)):
            self._failed.add(task)
            note = f"no video of {task} could be rendered, which does not affect the run: {problem}"
            self._folder.log(f"Warning: {note}" if asked_for else f"For the report, {note}")


def _dated(recording: Recording, updates: int) -> Recording:
    return replace(recording, caption=f"{recording.caption}, after {updates:,} updates")


def forked(work: Callable[[], Work[None]], patience: float, limit: float) -> Work[str]:
    """Do `work` in a forked process, so that neither its crash nor its hang costs the run.

    Returns why it failed, or "". It is killed if one step takes `patience` seconds, or all of them `limit` seconds.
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


def _work_and_exit(work: Callable[[], Work[None]], reader: int, pipe: int) -> NoReturn:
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
