"""Writes a run's metrics as TensorBoard scalars."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from protocol.formats.metrics import Row

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class Scalars:
    """Writes each number of a row twice: over updates, and over environment steps. `origin` is the run's start."""

    def __init__(self, writer: "SummaryWriter", origin: float) -> None:
        self._writer = writer
        self._origin = origin
        self._matches: list[Row] = []  # they have no `env_steps`, and wait for those of the evaluation that they are in

    def add(self, row: Row) -> None:
        if "env_steps" not in row:
            self._matches.append(row)
            return
        if row["kind"] == "evaluation":
            self.place_matches(row["env_steps"])
        self._write(row, row["env_steps"])

    def place_matches(self, env_steps: int) -> None:
        for row in self._matches:
            self._write(row, env_steps)
        self._matches.clear()

    def _write(self, row: Row, env_steps: int) -> None:
        kind = f"{row['kind']}/{row['task']}" if row.get("task") else row["kind"]
        for name, value in row.items():
            if isinstance(value, int | float) and name not in ("format", "step", "seconds"):
                for prefix, position in (("", row["step"]), ("by_env_steps/", env_steps)):
                    self._writer.add_scalar(f"{prefix}{kind}/{name}", value, position, self._origin + row["seconds"])


@contextmanager
def tensorboard_writer(folder: Path) -> Iterator["SummaryWriter"]:
    """Open a new event file in `folder`. A failed write, as on a full disk, is an OSError from the next call.

    TensorBoard writes from a thread of its own. That thread passes its error to the caller, but also dies of it, which
    would print a traceback above the run's own message. So that one traceback is left out.
    """
    from torch.utils.tensorboard import SummaryWriter  # only now, so that the roles start meanwhile

    previous_hook = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        in_writer_thread = type(failure.thread).__module__.startswith("tensorboard.")
        if not (in_writer_thread and isinstance(failure.exc_value, OSError)):
            previous_hook(failure)

    threading.excepthook = hook
    earlier_threads = set(threading.enumerate())
    try:
        with SummaryWriter(str(folder)) as writer:
            yield writer
    except OSError:
        # The writer's thread may not have reached the hook yet.
        for thread in set(threading.enumerate()) - earlier_threads:
            if type(thread).__module__.startswith("tensorboard."):
                thread.join(timeout=1.0)
        raise
    finally:
        threading.excepthook = previous_hook
