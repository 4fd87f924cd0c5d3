"""The learners of a data-parallel run, through torch.distributed. They listen on loopback only."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from protocol.errors import PeerLostError

# A rank that waits for replay still meets the others many times a second, so only a frozen one takes this long.
PATIENCE = timedelta(minutes=5)


class Group:
    """`meeting` is a file that no earlier group has used. A TCP store would listen on every interface."""

    def __init__(self, meeting: Path, rank: int, world: int, device: torch.device) -> None:
        self._world = world
        backends: Any = distributed
        with _peers():
            store = backends.FileStore(str(meeting), world)
            options = backends.ProcessGroupGloo._Options()
            options._devices, options._timeout = [backends.ProcessGroupGloo.create_device("127.0.0.1")], PATIENCE
            # Plans always travel on the host, so that agreeing on one never waits for a GPU.
            self._host = self._device = backends.ProcessGroupGloo(store, rank, world, options)
            if device.type == "cuda":
                os.environ["NCCL_SOCKET_IFNAME"] = "lo"
                self._device = backends.ProcessGroupNCCL(backends.PrefixStore("nccl", store), rank, world)

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """Every rank's values. No rank returns before all have called."""
        rows = torch.zeros(self._world, len(values), dtype=torch.float64)
        with _peers():
            self._host._allgather_base(rows.view(-1), torch.tensor(values, dtype=torch.float64)).wait()
        return rows.tolist()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            plain = tensor.contiguous()
            with _peers():
                self._device.broadcast([plain]).wait()
            tensor.copy_(plain)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """In place, in one message."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _peers():
            self._device.allreduce([flat]).wait()
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


@contextmanager
def _peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"it lost the other learners\n{error}") from None
