"""The files of a run. None holds the folder's own path, so it can be moved or copied."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import tomli_w
from msgspec import Struct

from protocol import files
from protocol.errors import InputError
from protocol.messages import Report, ServerStatus
from protocol.settings import Settings

STATUS_FORMAT = 1
METRICS_FORMAT = 1

State = Literal["starting", "waiting", "training", "finished", "stopped", "failed"]
ENDED = ("finished", "stopped", "failed")


class RunStatus(Struct):
    """status.json."""

    format: int
    state: State = "starting"
    reason: str = ""  # why it ended
    launch: int = 0  # how often the run has been resumed
    seconds: float = 0.0  # over all launches
    progress: float = 0.0
    env_steps: int = 0
    updates: int = 0
    mean_return: float | None = None  # of recent training episodes
    score: float | None = None  # of the newest evaluation
    bottleneck: Literal["actors", "replay", "learner"] = "actors"
    pid: int = 0  # the supervisor's
    actors_wanted: int = 0
    actors_needed: int | None = None  # to keep the learner busy
    pending: dict[str, str] = {}  # each role that is not running, and why
    restarts: dict[str, int] = {}
    learners: list[Report] = []
    actors: list[Report] = []
    evaluators: list[Report] = []
    services: list[Report] = []
    replay: list[ServerStatus] = []


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def open(path: str | Path) -> "RunFolder":
        folder = RunFolder(Path(path).expanduser())
        if not folder.config.is_file():
            raise InputError(f"{path} is not a run folder: it has no config.toml")
        return folder

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def replay(self) -> Path:
        return self.path / "replay"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def learner_log(self) -> Path:
        return self.path / "learner.log"

    def checkpoint(self, which: str | int) -> Path:
        """`latest`, `best`, or a step."""
        return self.checkpoints / (f"step-{which}" if str(which).isdecimal() else str(which))

    def kept_steps(self) -> list[int]:
        steps = (path.name.removeprefix("step-") for path in self.checkpoints.glob("step-*"))
        return sorted(int(step) for step in steps if step.isdecimal())

    def lock(self) -> int:
        return files.lock(self.path / "lock", "a live run. Stop it first")

    @property
    def live(self) -> bool:
        return files.is_locked(self.path / "lock")

    def write_config(self, settings: Settings) -> None:
        files.write_atomically(self.config, tomli_w.dumps(msgspec.to_builtins(settings)).encode())

    def write_status(self, status: RunStatus, durable: bool = False) -> None:
        files.write_json(self.path / "status.json", status, durable=durable)

    def saved_status(self) -> RunStatus:
        return files.read_json(self.path / "status.json", RunStatus, STATUS_FORMAT)

    def status(self) -> RunStatus:
        live = self.live  # first: a run that ends in between has by then saved how it ended
        status = self.saved_status()
        if not live and status.state not in ENDED:
            status.state, status.reason = "failed", "its supervisor is gone. `repertory resume` continues it"
        return status

    def log(self, line: str) -> None:
        """Add to learner.log. One append each, so lines of different processes do not mix."""
        with self.learner_log.open("ab", buffering=0) as file:
            file.write(f"{time.strftime('%H:%M:%S')} {line}\n".encode())

    def record(self, kind: str, values: Mapping[str, float | str | None], task: str = "") -> None:
        """Add to metrics.jsonl."""
        row: dict[str, object] = {"format": METRICS_FORMAT, "kind": kind, **({"task": task} if task else {})}
        # Users choose the names of episodes' statistics.
        row |= {name: value for name, value in values.items() if name not in ("format", "kind", "task")}
        with self.metrics.open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(row) + b"\n")

    def record_event(self, kind: str, status: RunStatus, **values: float | str) -> None:
        self.record(kind, {"step": status.updates, "env_steps": status.env_steps, "seconds": status.seconds, **values})

    def recorded(self, kind: str) -> list[dict[str, Any]]:
        return [row for row in decode_metrics(Tail(self.metrics, 0).lines()) if row["kind"] == kind]


def decode_metrics(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with suppress(msgspec.DecodeError):  # a full disk cut it short
            yield msgspec.json.decode(line)


class Tail:
    """Reads the whole lines that a growing file has gained."""

    def __init__(self, path: Path, position: int | None = None) -> None:
        """From `position`, or from the file's present end."""
        self._path = path
        self._position = (path.stat().st_size if path.exists() else 0) if position is None else position

    def lines(self) -> list[str]:
        if not self._path.exists():
            return []
        if self._path.stat().st_size < self._position:  # it was rotated
            self._position = 0
        with self._path.open("rb") as file:
            file.seek(self._position)
            data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        self._position += len(whole)
        return whole.decode(errors="replace").splitlines()
