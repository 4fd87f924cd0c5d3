"""Passes a run's evaluations to the `on_evaluation` function of `train` and `resume`."""

import subprocess
from collections.abc import Callable
from contextlib import suppress

from protocol.errors import InputError
from protocol.formats.metrics import Row, decode_metrics
from protocol.formats.run_folder import RunFolder, Tail
from protocol.process.global_random import keeping_global_generators

OnEvaluation = Callable[[Row], object]
POLL_SECONDS = 0.1


def check_callback(on_evaluation: OnEvaluation | None, detach: bool) -> None:
    if on_evaluation is None:
        return
    if not callable(on_evaluation):
        raise InputError(f"on_evaluation must be a function of an evaluation's row, not {on_evaluation!r}")
    if detach:
        raise InputError("on_evaluation is called while you wait for the run, so it takes no detach. Use run.metrics()")


class EvaluationCallback:
    """Follows metrics.jsonl from its present end, until `on_evaluation` returns true or raises."""

    def __init__(self, folder: RunFolder, on_evaluation: OnEvaluation | None) -> None:
        self._metrics = Tail(folder.metrics)
        self._on_evaluation = on_evaluation
        self._stopped = False
        self._error: Exception | None = None

    def should_stop(self) -> bool:
        """Call the function with each new evaluation. Its error stops the run, and is kept for `finish`."""
        if self._on_evaluation is None:
            return False
        import torch

        for row in decode_metrics(self._metrics.lines()):
            if row["kind"] == "evaluation" and "task" not in row and not self._stopped:
                try:
                    # A serial run draws from these generators, and must learn the same with any callback.
                    with keeping_global_generators(), torch.random.fork_rng(devices=[]):
                        self._stopped = bool(self._on_evaluation(row))
                except Exception as error:
                    self._stopped = True
                    self._error = error
        return self._stopped

    def follow(self, process: "subprocess.Popen[bytes]") -> None:
        """Return once the run's process has ended, or the run should stop."""
        while process.poll() is None and not self.should_stop():
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)

    def finish(self) -> None:
        """Pass on the last evaluations of a run that has ended, and raise the function's error, if it had one."""
        self.should_stop()
        if self._error:
            raise self._error
