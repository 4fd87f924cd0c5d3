"""Watches and controls a run from another process, by its folder and control socket. Imports neither torch nor Ray."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from protocol.errors import InputError, RunError, unknown
from protocol.formats.metrics import decode_metrics
from protocol.formats.run_folder import RunFolder, Tail
from protocol.messages import MAX_ACTORS, Request, Scale, Scaled, Stop
from protocol.transport.access import Access
from protocol.transport.channel import Channel
from protocol.transport.link import SocketLink
from protocol.transport.wire import Message

CONTROL_SECONDS = 60.0  # how long to wait for the supervisor's answer


class Run:
    """A handle on a live or ended run. It can be used wherever a path can."""

    def __init__(self, path: str | Path) -> None:
        self._folder = RunFolder.open(path)
        self.path = self._folder.path

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def status(self) -> dict[str, Any]:
        """The dict that `repertory status --json` prints."""
        status: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self._folder.status()))
        return status

    def metrics(self, kind: str | None = None) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl so far, oldest first: all, or those of one `kind`, such as "evaluation"."""
        rows = decode_metrics(Tail(self._folder.metrics, 0).lines())
        return [row for row in rows if kind in (None, row["kind"])]

    def scale(self, actors: int | str, max: int | None = None) -> str:
        """Change the number of actors of a live run. With "auto" the run keeps choosing it, from 1 to `max`.

        Returns the reason why so many will not all help, or "".
        """
        if actors == "auto":
            request = Scale(MAX_ACTORS if max is None else max, auto=True)
            if not 1 <= request.actors <= MAX_ACTORS:
                raise InputError(f"the largest number of actors must be from 1 to {MAX_ACTORS:,}, not {max}")
        elif max is not None:
            raise InputError("a largest number of actors (--max) goes only with auto")
        elif isinstance(actors, str) or not 0 <= actors <= MAX_ACTORS:
            raise InputError(f"the number of actors must be from 0 to {MAX_ACTORS:,}, or auto, not {actors}")
        else:
            request = Scale(actors)
        reply = self._control(request)
        if reply is None:
            setting = "actors.auto_max" if request.auto else "actors.count"
            raise InputError(f"{self.path} is not running. Resume it with --set {setting}={request.actors}")
        return reply.body(Scaled).remark

    def stop(self) -> None:
        """Ask the run to save and end, and wait until it has. Does nothing if it has already ended."""
        self._control(Stop())
        self._wait_for_end()

    def wait(self) -> None:
        """Wait until the run ends. Raises RunError if it failed."""
        self._wait_for_end()
        status = self._folder.status()
        if status.state == "failed":
            raise RunError(f"{self.path} failed: {status.reason}")

    def _wait_for_end(self) -> None:
        while self._folder.live:
            time.sleep(0.05)

    def _control(self, request: Request) -> Message | None:
        """Send a request to the supervisor and wait for its answer. Returns None if the run has ended."""
        deadline = time.monotonic() + CONTROL_SECONDS
        # Until the supervisor has recorded its pid, control.json is missing or left from an earlier launch.
        while self._folder.live and not self._folder.saved_status().pid:
            time.sleep(0.05)
        if not self._folder.live:
            return None
        access = Access.read(self.path / "control.json")
        with closing(Channel(SocketLink(access.supervisor, access))) as channel:
            ticket = channel.send(request)
            while ticket.reply is None and self._folder.live:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the supervisor of {self.path} has not answered in {CONTROL_SECONDS:g} s")
                channel.poll(0.1)
        return None if ticket.reply is None else ticket.result()


def log_lines(folder: RunFolder, role: str, follow: bool) -> Iterator[str]:
    """Yield the lines of a role's log. With `follow`, keep yielding new ones until the run ends."""
    paths = {path.stem: path for path in folder.logs.glob("*.log")} | {"learner": folder.learner_log}
    if role not in paths:
        raise unknown("role", role, paths)
    tail = Tail(paths[role], 0)
    with suppress(KeyboardInterrupt):
        while follow and folder.live:
            yield from tail.lines()
            time.sleep(0.1)
    yield from tail.lines()
