"""MuZero's reanalyse: between its steps, an actor recomputes the targets of stored items with newer weights."""

import torch

from protocol.interfaces.algorithm import Reanalysis
from protocol.messages import ServerStatus
from protocol.transport.channel import Ticket
from protocol.transport.client import ReplayClient, read_batch


class Reanalyser:
    """Schedules reanalysis so that it makes up `Reanalysis.share` of the actor's work.

    One sample request is always in flight. Steps played before the first reply do not count, because the table is below
    its `min_size` until then. With `defer`, the first is sent only once the table has reached that size: one waiting
    request for each of many tasks would fill the channel.
    """

    def __init__(self, reanalysis: Reanalysis, replay: ReplayClient, defer: bool) -> None:
        self._reanalysis = reanalysis
        self._replay = replay
        self._request = None if defer else replay.channel.send(reanalysis.read.request())
        self._status_request: Ticket | None = None
        self._started = False
        self._items_due = 0.0

    def played(self, steps: int) -> None:
        """Count newly played environment steps towards the next batch."""
        if self._request is None:
            if self._reached_min_size():
                self._request = self._replay.channel.send(self._reanalysis.read.request())
            return
        self._started |= self._request.answered()
        if self._started:
            share = self._reanalysis.share
            self._items_due += steps * share / (1 - share)

    def _reached_min_size(self) -> bool:
        """Poll, without blocking, whether the table holds enough items to be sampled."""
        if self._status_request is None:
            self._status_request = self._replay.refresh()
            return False
        if not self._status_request.answered():
            return False
        request, self._status_request = self._status_request, None
        status = request.result().body(ServerStatus).tables[self._reanalysis.read.table]
        return status.inserted >= status.min_size

    @property
    def due(self) -> bool:
        """Whether enough steps have been played to reanalyse a whole batch."""
        return self._items_due >= self._reanalysis.read.count

    def reanalyse(self, progress: float) -> bool:
        """Recompute one batch's targets and write them back. Returns False if the batch has not arrived yet."""
        if not (self._request and self._request.answered()):
            return False
        read = self._reanalysis.read
        batch = read_batch(self._request.result())
        self._request = self._replay.channel.send(read.request())
        with torch.inference_mode():
            self._replay.update(read.table, batch.ids, None, self._reanalysis.reanalyse(batch.data, progress))
        self._items_due -= read.count
        return True
