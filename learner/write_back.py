"""What jobs write to replay: new priorities, columns and rows."""

from collections import deque
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from protocol.interfaces.job import Add, Write
from protocol.tables import Chunks
from protocol.transport.client import ReplayClient


@dataclass(slots=True)
class _PendingWrite:
    """A write whose tensors are being copied to the host."""

    write: Write | Add
    copied: torch.cuda.Event | None  # None off CUDA, where a copy is complete at once

    def on_host(self) -> bool:
        return self.copied is None or self.copied.query()


class WriteBack:
    """Sends a job's new priorities, columns and rows to replay, without making the learner wait for the GPU."""

    def __init__(self, replay: ReplayClient, device: torch.device) -> None:
        self._replay = replay
        self._device = device
        self._pending: deque[_PendingWrite] = deque()

    def add(self, write: Write | Add) -> None:
        """Start to copy the write's tensors to the host."""
        if isinstance(write, Add):
            write = Add(write.table, {name: _to_host(column) for name, column in write.rows.items()})
        else:
            priority = None if write.priority is None else _to_host(write.priority.float())
            columns = {name: _to_host(column) for name, column in write.columns.items()}
            write = Write(write.table, write.ids, priority, columns)
        copied = torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None
        self._pending.append(_PendingWrite(write, copied))

    def send(self) -> None:
        """Send the writes that have reached the host. Consecutive writes to the same fields share one message."""
        writes = []
        while self._pending and self._pending[0].on_host():
            write = self._pending.popleft().write
            if isinstance(write, Add):
                rows = {name: column.numpy() for name, column in write.rows.items()}
                self._replay.add(write.table, Chunks(rows), 0)
            else:
                writes.append(write)
        for _, alike in groupby(writes, lambda write: (write.table, write.priority is None, list(write.columns))):
            self._send_together(list(alike))

    def flush(self) -> None:
        """Wait for the device, and send every write."""
        if self._pending and (copied := self._pending[-1].copied):
            copied.synchronize()
        self.send()

    def _send_together(self, writes: list[Write]) -> None:
        priorities = [write.priority for write in writes if write.priority is not None]
        priority = torch.cat(priorities).numpy() if priorities else None
        columns = {name: torch.cat([write.columns[name] for write in writes]).numpy() for name in writes[0].columns}
        # A diverged update must not spoil replay. `check_finite` reports it before weights are next published.
        if all(np.isfinite(values).all() for values in (priority, *columns.values()) if values is not None):
            ids = np.concatenate([write.ids for write in writes])
            self._replay.update(writes[0].table, ids, priority, columns)


def _to_host(tensor: Tensor) -> Tensor:
    """Copy to the CPU, since the job may reuse its tensor. bfloat16, which NumPy lacks, becomes float32."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, non_blocking=True, copy=True)
