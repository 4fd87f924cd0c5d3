"""A client that keeps adding numbered chunks to a run's replay, and remembers which were acknowledged."""

import threading
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import repertory


class Witness:
    """Adds chunks from a thread. Each is one blank row of priority 0, whose `weights_version` is minus its number."""

    def __init__(self, run: Path, pause: float) -> None:
        self.acknowledged = 0
        self._run, self._pause = run, pause
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._add, daemon=True)
        self._thread.start()

    def _add(self) -> None:
        with repertory.connect(self._run / "connection.json", timeout=600) as replay:
            fields = replay.status()["tables"]["steps"]["fields"]
            row = {name: np.zeros((1, *field["shape"]), field["dtype"]) for name, field in fields.items()}
            while not self._stopping.wait(self._pause):
                replay.add("steps", row | {"weights_version": -1 - self.acknowledged}, priority=0)
                replay.flush()
                self.acknowledged += 1

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(60)


def faults(versions: Iterable[int], numbers: range) -> dict[int, int]:
    """Map each of the chunk `numbers` that is not among the stored `versions` exactly once to how often it is."""
    found = Counter(-version for version in versions)
    return {number: found[number] for number in numbers if found[number] != 1}
