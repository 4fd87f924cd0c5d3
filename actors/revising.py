"""The part of an actor's work that goes to rewriting stored items."""

import torch

from protocol.algorithm import Revision
from protocol.client import ReplayClient, read_batch


class Revising:
    """Keeps one batch asked for. Play owes nothing until the first has come, as the gate is closed until then."""

    def __init__(self, revision: Revision, replay: ReplayClient) -> None:
        self._revision, self._replay = revision, replay
        self._asked = replay.channel.send(revision.read.request())
        self._open, self._owed = False, 0.0

    def played(self, steps: int) -> None:
        self._open |= self._asked.answered()
        self._owed += self._open * steps * self._revision.share / (1 - self._revision.share)

    @property
    def due(self) -> bool:
        return self._owed >= self._revision.read.count

    def revise(self, progress: float) -> bool:
        """False if the batch has not come yet."""
        if not self._asked.answered():
            return False
        read, batch = self._revision.read, read_batch(self._asked.result())
        self._asked = self._replay.channel.send(read.request())
        with torch.inference_mode():
            self._replay.update(read.table, batch.ids, None, self._revision.revise(batch.data, progress))
        self._owed -= read.count
        return True
