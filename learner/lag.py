"""The learner's side of `Algorithm.max_lag`. replay_server/admission.py explains how actors are held to the bound."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from learner.group import Collectives
from learner.update import MetricMeans
from protocol.errors import InputError
from protocol.interfaces.job import Job, Read
from protocol.messages import Bounded, BoundLag
from protocol.tables import Batch
from protocol.transport.channel import Channel
from protocol.transport.wire import Message

# After a restart of the server, how long several ranks wait for a batch before they suspect that a slice was lost.
LOST_SLICE_SECONDS = 2.0
REMEMBERED_VERSIONS = 256

Batches = dict[str, Batch[Tensor]]


class LagBound:
    """Tells the server how far the queues are used, and collects each update's batch. Only rank 0's sends anything.

    Lag is counted in steps of the job `job_name`, which reads the queues. `max_lags` is keyed by table.
    """

    def __init__(
        self, job_name: str, job: Job, max_lags: Mapping[str, int], channel: Channel, world: int, rank: int = 0
    ) -> None:
        self.job_name = job_name
        self._queue_reads = {name: read for name, read in job.reads.items() if read.table in max_lags}
        # What the learner reads for the job, which may not have asked for the unrolls' versions.
        self.reads = {**job.reads, **{name: _with_version(read) for name, read in self._queue_reads.items()}}
        self._rank = rank
        self._max_lag = min(max_lags.values())
        self._channel = channel
        self._world = world
        self._last_ids: dict[str, int] = {}  # by table: the newest item that was trained on or skipped
        self._steps_of_version: dict[int, int] = {}  # the job's step count at each recent publication, oldest first
        self._floor = math.inf  # as `_oldest_usable` last found it, in the server's epoch `_floor_epoch`
        self._floor_epoch = -1
        self._growth = 1  # reads that the next update takes
        self._wanted_growth = 1
        self._collected: list[Batches] = []  # for the next update
        self._sent_at = time.monotonic()
        self._epoch = 0
        self._slices_in_doubt = False

    def published(self, version: int, steps: int) -> None:
        """Record the version that the server gave to the weights after `steps` steps."""
        self._steps_of_version[version] = steps
        if len(self._steps_of_version) > REMEMBERED_VERSIONS + self._max_lag:
            del self._steps_of_version[next(iter(self._steps_of_version))]

    def collect(self, batches: Batches, steps: int, group: Collectives | None, metrics: MetricMeans) -> Batches:
        """Take the job's next batches, after `steps` steps, and return those of its next update, joined.

        That is none while a grown batch is incomplete, or if these are left over from before a restart on any rank.
        It also logs their lag, and notes how far the queues have been used.
        """
        versions: list[int] = []
        last_ids: list[int] = []
        for name, read in self._queue_reads.items():
            if "weights_version" not in batches[name].data:
                raise InputError(
                    f"table {read.table!r} has no field weights_version, which max_lag needs. Use `unroll_queue`"
                )
            versions += batches[name].data["weights_version"].tolist()
            last_ids += divmod(int(batches[name].ids.max()), 2**32)  # in halves, as the all-gather carries float64
        own = [self._oldest_usable(steps), min(versions), *last_ids, self._growth]
        by_rank = group.gather(own) if group else [own]
        usable = min(row[1] for row in by_rank) >= by_rank[0][0]
        newest = {}
        for place, read in enumerate(self._queue_reads.values(), start=1):
            newest[read.table] = max(int(row[2 * place]) * 2**32 + int(row[2 * place + 1]) for row in by_rank)
        self.used(newest)
        metrics.add({"skipped_batches": float(not usable)})
        if not usable:
            self.send()
            return {}
        metrics.add({"unroll_lag": fmean(self._lag(version, steps) for version in versions)})
        self._collected.append(batches)
        if len(self._collected) < by_rank[0][-1]:
            return {}
        collected, self._collected = self._collected, []
        return {name: _joined([each[name] for each in collected]) for name in batches}

    def _lag(self, version: int, steps: int) -> int:
        """By how many steps these weights trail. One that is no longer remembered counts as the oldest that is."""
        oldest = next(iter(self._steps_of_version), version)
        return steps - self._steps_of_version.get(max(version, oldest), steps)

    def _oldest_usable(self, steps: int) -> float:
        """The oldest version of weights whose unrolls may be used after `steps` steps.

        A slow actor's unrolls are used however late they come. Too old are those from before this learner started, as
        a checkpoint does not say how they relate to it, and those that a restarted server may give out again.
        """
        if self._max_lag == 0 or self._floor_epoch != self._channel.epoch:
            within = (version for version, then in self._steps_of_version.items() if steps - then <= self._max_lag)
            self._floor = next(within, math.inf)
            if self._floor < math.inf:
                self._floor_epoch = self._channel.epoch
        return self._floor

    def used(self, last_ids: Mapping[str, int]) -> None:
        """Record the id of the newest item in each table's batch, over all ranks.

        A batch can be older than the one before it: a restarted server may give out items a second time.
        """
        self._last_ids = {table: max(last, self._last_ids.get(table, 0)) for table, last in last_ids.items()}

    def send(self) -> None:
        """Let the actors play on. The weights of the newest step must have been sent before."""
        if self._rank:
            return
        if not self._collected:
            self._growth = self._wanted_growth
        for read in self._queue_reads.values():
            batch_size = math.ceil(read.count / self._world) * self._world * self._growth
            request = BoundLag(read.table, batch_size, self._max_lag, self._last_ids.get(read.table))
            self._channel.send(request, on_reply=self._on_bounded)
        self._sent_at = time.monotonic()

    def _on_bounded(self, reply: Message) -> None:
        self._wanted_growth = reply.body(Bounded).growth or self._wanted_growth

    def recover_lost_slices(self) -> None:
        """Call while there is no batch. Makes room for more unrolls if some may have left the queue unused.

        When the server restarts after only some ranks have read their slices of a batch, the others draw that batch
        again, and the first ranks' slices of it are never collected. No count of batches shows that all such draws
        are over, so the doubt lasts. Room that was not needed costs one skipped batch.
        """
        if self._epoch != self._channel.epoch:
            self._slices_in_doubt = self._epoch > 0 and self._world > 1
            self._epoch = self._channel.epoch
        if self._slices_in_doubt and time.monotonic() > self._sent_at + LOST_SLICE_SECONDS:
            self._last_ids = {}
            self.send()


def _with_version(read: Read) -> Read:
    if read.fields is None or "weights_version" in read.fields:
        return read
    return replace(read, fields=[*read.fields, "weights_version"])


def _joined(parts: Sequence[Batch[Tensor]]) -> Batch[Tensor]:
    if len(parts) == 1:
        return parts[0]
    lengths = [part.lengths for part in parts if part.lengths is not None]
    return replace(
        parts[-1],
        data={name: torch.cat([part.data[name] for part in parts]) for name in parts[0].data},
        mask={name: torch.cat([part.mask[name] for part in parts]) for name in parts[0].mask},
        probability=torch.cat([part.probability for part in parts]),
        ids=np.concatenate([part.ids for part in parts]),
        lengths=np.concatenate(lengths) if lengths else None,
        growth=len(parts),
    )
