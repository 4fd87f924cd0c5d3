"""Writes a run's metrics as TensorBoard scalars."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter


@contextmanager
def tensorboard_writer(folder: Path) -> Iterator[SummaryWriter]:
    """Open a new event file in `folder`. A failed write, as on a full disk, is an OSError from the next call.

    TensorBoard writes from a thread of its own. That thread passes its error to the caller, but also dies of it, which
    would print a traceback above the run's own message. So that one traceback is left out.
    """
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
