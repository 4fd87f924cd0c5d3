"""A job's traffic with replay: batches asked for ahead, and writes sent once the device has them."""

from collections import deque
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from learner.context import TrainingContext
from protocol.algorithm import Add, Read, Write
from protocol.messages import Sampled, Share
from protocol.tables import Batch, Chunks
from protocol.transport.channel import Channel, Ticket
from protocol.transport.client import ReplayClient, read_batch


class Prefetcher:
    """Keeps `depth` requests out. ZeroMQ's own thread receives and decrypts their replies."""

    def __init__(self, channel: Channel, read: Read, depth: int, context: TrainingContext, share: Share | None) -> None:
        self.batches: deque[Batch[Tensor]] = deque()
        self.env_steps = 0  # when the newest batch was drawn
        self._channel, self._context = channel, context
        self._read, self._share = read, share
        self._tickets = deque(self._ask() for _ in range(depth))

    def _ask(self) -> Ticket:
        if self._share:
            self._share.draw += 1
        return self._channel.send(self._read.request(self._share))

    def refill(self) -> None:
        """Once the batches in hand are used up, take all that have come, and ask for as many again."""
        for _ in range(0 if self.batches else len(self._tickets)):
            if not self._tickets[0].answered():
                return
            reply = self._tickets.popleft().result()
            self._tickets.append(self._ask())
            self.env_steps = reply.body(Sampled).env_steps
            self.batches.append(self._context.to_device(read_batch(reply)))


@dataclass(slots=True)
class _Copying:
    write: Write | Add  # with its tensors on their way to the host
    copied: torch.cuda.Event | None


class WriteBack:
    def __init__(self, replay: ReplayClient, device: torch.device) -> None:
        self._replay, self._device = replay, device
        self._queue: deque[_Copying] = deque()

    def add(self, write: Write | Add) -> None:
        if isinstance(write, Add):
            write = Add(write.table, {name: _to_host(column) for name, column in write.rows.items()})
        else:
            priority = None if write.priority is None else _to_host(write.priority.float())
            write = Write(write.table, write.ids, priority, {name: _to_host(c) for name, c in write.columns.items()})
        copied = torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None
        self._queue.append(_Copying(write, copied))

    def flush(self) -> None:
        """Wait for the device, and send every write."""
        if self._queue and (copied := self._queue[-1].copied):
            copied.synchronize()
        self.send()

    def send(self) -> None:
        """Those that have reached the host. Writes of one kind share a message."""
        arrived = []
        while self._queue and ((copied := self._queue[0].copied) is None or copied.query()):
            write = self._queue.popleft().write
            if isinstance(write, Add):
                self._replay.add(write.table, Chunks({name: rows.numpy() for name, rows in write.rows.items()}), 0)
            else:
                arrived.append(write)
        for (table, _, names), group in groupby(arrived, lambda w: (w.table, w.priority is None, list(w.columns))):
            writes = list(group)
            priorities = [write.priority for write in writes if write.priority is not None]
            priority = torch.cat(priorities).numpy() if priorities else None
            columns = {name: torch.cat([write.columns[name] for write in writes]).numpy() for name in names}
            # A diverged step writes nothing. The next publication reports it.
            if all(np.isfinite(values).all() for values in (priority, *columns.values()) if values is not None):
                self._replay.update(table, np.concatenate([write.ids for write in writes]), priority, columns)


def _to_host(tensor: Tensor) -> Tensor:
    """A copy, since the job may reuse its tensor before the write is sent. NumPy has no bfloat16."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, non_blocking=True, copy=True)
