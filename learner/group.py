"""Collective operations between the learners of a data-parallel run, through torch.distributed."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch
from torch import Tensor, distributed

from learner.meeting_store import MeetingStore
from protocol.errors import PeerLostError
from protocol.transport.access import Meeting

# A rank that waits for replay still joins an all-gather many times a second, so only a frozen one takes this long.
TIMEOUT = timedelta(minutes=5)
LOOPBACK_INTERFACE = "lo"


class Collectives(Protocol):
    """What a learner needs of the other ranks. `Group` describes each operation."""

    def gather(self, values: Sequence[float]) -> list[list[float]]: ...

    def broadcast(self, tensors: Sequence[Tensor]) -> None: ...

    def all_reduce(self, tensors: Sequence[Tensor]) -> None: ...


class Group:
    """One rank's process group: Gloo for values on the CPU, and NCCL for tensors on a GPU.

    Ranks on one host find each other through the file `meeting`, which no earlier group may have used, and listen on
    loopback only. For ranks on several hosts, `meeting` has an address of rank 0, and each listens on the network
    interface by which it reaches that. torch's default group is left alone, so ranks can be threads of one process.
    """

    def __init__(self, meeting: Path | Meeting, rank: int, world: int, device: torch.device) -> None:
        self._world = world
        backends: Any = distributed  # torch's type stubs lack the backends' collectives
        with _failure_as_peer_lost():
            if isinstance(meeting, Path):
                interface = LOOPBACK_INTERFACE
                store = backends.FileStore(str(meeting), world)
            else:
                host, _, port = meeting.address.rpartition(":")
                interface = _interface_towards(host, int(port))
                store = MeetingStore(meeting, serve=rank == 0, timeout=TIMEOUT)
            self._store = store  # torch does not keep a store that is written in Python alive
            # Neither backend authenticates its peers, so an interface that the user's shell names is overridden.
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without the sign, a prefix of names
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
            backend = self._device_backend if tensor.is_cuda else self._cpu_backend
            with _failure_as_peer_lost():
                backend.broadcast([contiguous]).wait()
            tensor.copy_(contiguous)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite each tensor with its sum over all ranks. They travel together in one message."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _failure_as_peer_lost():
            self._device_backend.allreduce([flat]).wait()
        sums = flat.split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, sums, strict=True):
            tensor.copy_(total.view(tensor.shape))


def broadcast_bytes(group: Collectives, data: bytes) -> bytes:
    """Return the `data` of rank 0, whatever the other ranks give."""
    size = int(group.gather([len(data)])[0][0])
    if not size:
        return b""
    buffer = bytearray(data.ljust(size)[:size])
    group.broadcast([torch.frombuffer(buffer, dtype=torch.uint8)])
    return bytes(buffer)


def _interface_towards(host: str, port: int) -> str:
    """The name of the network interface through which this machine reaches `host`."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # looks up the route, and sends nothing
        own = probe.getsockname()[0]
    return next(name for name, addresses in psutil.net_if_addrs().items() if own in (one.address for one in addresses))


@contextmanager
def _failure_as_peer_lost() -> Iterator[None]:
    """torch.distributed reports a dead or frozen rank as a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"it lost the other learners\n{error}") from None
