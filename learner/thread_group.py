"""Collective operations between learners that are threads of one process, for trying an algorithm on several ranks."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from protocol.errors import InputError


class Meeting:
    """Where the ranks exchange values. After `barrier.abort()`, each rank that waits raises BrokenBarrierError."""

    def __init__(self, world: int) -> None:
        self.barrier = threading.Barrier(world)
        self.offers: list[Any] = [None] * world


class ThreadGroup:
    """One rank's `Collectives`. It opens no socket, and raises where ranks that disagree would hang a `Group`."""

    def __init__(self, meeting: Meeting, rank: int) -> None:
        self._meeting = meeting
        self._rank = rank

    def _exchange(self, operation: str, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """Return a copy of every rank's tensors."""
        meeting = self._meeting
        call = (operation, [tensor.shape for tensor in tensors])
        meeting.offers[self._rank] = (call, [tensor.detach().clone() for tensor in tensors])
        meeting.barrier.wait()
        offers = list(meeting.offers)
        meeting.barrier.wait()
        if any(other_call != call for other_call, _ in offers):
            raise InputError("the learners did not make the same calls of `optimize` and `sum_over_learners`")
        return [offered for _, offered in offers]

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        own = torch.tensor(values, dtype=torch.float64)
        return [offered.tolist() for (offered,) in self._exchange("gather", [own])]

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        for tensor, first in zip(tensors, self._exchange("broadcast", tensors)[0], strict=True):
            tensor.copy_(first)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        for tensor, *by_rank in zip(tensors, *self._exchange("all_reduce", tensors), strict=True):
            tensor.copy_(torch.stack(by_rank).sum(0))
