"""The part of an actor's work that goes to rewriting stored items."""

import torch

from protocol.algorithm import Reanalysis
from protocol.transport.client import ReplayClient, read_batch


class Reanalyser:
    """Keeps one batch asked for. Play owes nothing until the first has come, as the gate is closed until then."""

    def __init__(self, reanalysis: Reanalysis, replay: ReplayClient) -> None:
        self._reanalysis, self._replay = reanalysis, replay
        self._asked = replay.channel.send(reanalysis.read.request())
        self._open, self._owed = False, 0.0

    def played(self, steps: int) -> None:
        self._open |= self._asked.answered()
        self._owed += self._open * steps * self._reanalysis.share / (1 - self._reanalysis.share)

    @property
    def due(self) -> bool:
        return self._owed >= self._reanalysis.read.count

    def reanalyse(self, progress: float) -> bool:
        """False if the batch has not come yet."""
        if not self._asked.answered():
            return False
        read, batch = self._reanalysis.read, read_batch(self._asked.result())
        self._asked = self._replay.channel.send(read.request())
        with torch.inference_mode():
            self._replay.update(read.table, batch.ids, None, self._reanalysis.reanalyse(batch.data, progress))
        self._owed -= read.count
        return True
