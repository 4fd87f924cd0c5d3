"""Collective operations between the learners of a data-parallel run, through torch.distributed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, distributed

from protocol.errors import PeerLostError

# A rank that waits for replay still joins an all-gather many times a second, so only a frozen one takes this long.
TIMEOUT = timedelta(minutes=5)
LOOPBACK_INTERFACE = "lo"


class Collectives(Protocol):
    """What a learner needs of the other ranks. `Group` describes each operation."""

    def gather(self, values: Sequence[float]) -> list[list[float]]: ...

    def broadcast(self, tensors: Sequence[Tensor]) -> None: ...

    def all_reduce(self, tensors: Sequence[Tensor]) -> None: ...


class Group:
    """One rank's process group: Gloo for values on the CPU, and NCCL for tensors on a GPU. It listens on loopback only.

    The ranks find each other through `store_file`, which no earlier group may have used. A TCP store would listen on
    every interface. torch's default group is left alone, so several ranks can be threads of one process.
    """

    def __init__(self, store_file: Path, rank: int, world: int, device: torch.device) -> None:
        self._world = world
        # Neither backend authenticates its peers, so an interface that the user's shell names is overridden.
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
        os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
        backends: Any = distributed  # torch's type stubs lack the backends' collectives
        with _failure_as_peer_lost():
            store = backends.FileStore(str(store_file), world)
            self._cpu_backend = backends.ProcessGroupGloo(store, rank, world, TIMEOUT)
            if device.type == "cuda":
                self._device_backend = backends.ProcessGroupNCCL(backends.PrefixStore("nccl", store), rank, world)
            else:
                self._device_backend = self._cpu_backend

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """All-gather: return every rank's values, as [world, len(values)]. No rank returns before all have called.

        It runs on the CPU, so that agreeing on the next update never waits for a GPU.
        """
        own = torch.tensor(values, dtype=torch.float64)
        by_rank = [torch.empty_like(own) for _ in range(self._world)]
        with _failure_as_peer_lost():
            self._cpu_backend.allgather([by_rank], [own]).wait()
        return [row.tolist() for row in by_rank]

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite each tensor with that of rank 0."""
        for tensor in tensors:
            contiguous = tensor.contiguous()
            with _failure_as_peer_lost():
                self._device_backend.broadcast([contiguous]).wait()
            tensor.copy_(contiguous)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite each tensor with its sum over all ranks. They travel together in one message."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _failure_as_peer_lost():
            self._device_backend.allreduce([flat]).wait()
        sums = flat.split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, sums, strict=True):
            tensor.copy_(total.view(tensor.shape))


@contextmanager
def _failure_as_peer_lost() -> Iterator[None]:
    """torch.distributed reports a dead or frozen rank as a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"it lost the other learners\n{error}") from None
