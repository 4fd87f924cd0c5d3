"""Prefetching: the learner requests batches from replay before its jobs need them."""

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace

from torch import Tensor

from learner.context import TrainingContext
from protocol.algorithm import Job, Read
from protocol.errors import InputError
from protocol.messages import Sampled, Share
from protocol.role import RoleContext
from protocol.tables import Batch
from protocol.transport.channel import Channel, Ticket
from protocol.transport.client import read_batch
from protocol.transport.packing import Array
from protocol.transport.routing import Router
from protocol.transport.wire import MAX_OUTSTANDING

# The rate limiter may hold a SAMPLE request for long. Half of each channel stays free for other requests.
MAX_SAMPLES_IN_FLIGHT = MAX_OUTSTANDING // 2


class Prefetcher:
    """Keeps `depth` SAMPLE requests of one read in flight. ZeroMQ's own thread receives and decrypts their replies.

    With several learners, `share` says which slice of each batch is this rank's.
    """

    def __init__(self, channel: Channel, read: Read, depth: int, context: TrainingContext, share: Share | None) -> None:
        self.batches: deque[Batch[Tensor]] = deque()  # on the learner's device, oldest first
        self.versions: deque[Array | None] = deque()  # each batch's `weights_version` on the host, if it was read
        self.table = read.table
        self.env_steps = 0  # the run's environment steps when the newest batch was sampled
        self.channel = channel
        self._context = context
        self._read = read
        self._share = share
        self._in_flight = deque(self._request() for _ in range(depth))

    def _request(self) -> Ticket:
        if self._share:
            self._share.draw += 1
        return self.channel.send(self._read.request(self._share))

    def refill(self) -> None:
        """If `batches` is empty, move every reply that has arrived into it, and request a new batch for each."""
        if self.batches:
            return
        for _ in range(len(self._in_flight)):
            if not self._in_flight[0].answered():
                return
            reply = self._in_flight.popleft().result()
            self._in_flight.append(self._request())
            self.env_steps = reply.body(Sampled).env_steps
            batch = read_batch(reply)
            self.versions.append(batch.data.get("weights_version"))
            self.batches.append(self._context.to_device(batch))

    def pop(self) -> Batch[Tensor]:
        if isinstance(self.channel.link, Router) and self.channel.link.needs_polling:
            self.channel.poll()
        self.versions.popleft()
        return self.batches.popleft()


class JobBatches:
    """The prefetched batches of all jobs, with one `Prefetcher` for each read of each job.

    Every prefetcher needs at least one request in flight, so the reads that do not fit `channel` get further channels.
    Reads of the tables in `versioned` always include `weights_version`.
    """

    def __init__(
        self,
        jobs: Mapping[str, Job],
        prefetch: int,
        context: TrainingContext,
        channel: Channel,
        role_context: RoleContext,
        world: int,
        versioned: Collection[str] = (),
    ) -> None:
        self._by_job: dict[str, dict[str, Prefetcher]] = {name: {} for name in jobs}
        self._prefetchers: list[Prefetcher] = []
        self._extra_channels: list[Channel] = []
        reads = sum(len(job.reads) for job in jobs.values())
        depth = min(prefetch, max(1, MAX_SAMPLES_IN_FLIGHT // reads))
        launch, start = role_context.incarnation
        for job_name, job in jobs.items():
            for index, (read_name, read) in enumerate(job.reads.items()):
                if self._prefetchers and len(self._prefetchers) % MAX_SAMPLES_IN_FLIGHT == 0:
                    channel = Channel(role_context.connect())
                    self._extra_channels.append(channel)
                share = None
                if world > 1:
                    share = Share(f"{launch}-{start}/{job_name}/{index}", 0, role_context.slot, world)
                if read.table in versioned and read.fields is not None and "weights_version" not in read.fields:
                    read = replace(read, fields=[*read.fields, "weights_version"])
                prefetcher = Prefetcher(channel, read, depth, context, share)
                self._by_job[job_name][read_name] = prefetcher
                self._prefetchers.append(prefetcher)

    @property
    def ready_jobs(self) -> dict[str, int]:
        """The jobs that have a batch for every read, each with the total rows of those batches."""
        return {
            name: sum(prefetcher.batches[0].rows for prefetcher in prefetchers.values())
            for name, prefetchers in self._by_job.items()
            if all(prefetcher.batches for prefetcher in prefetchers.values())
        }

    def pop(self, job_name: str) -> dict[str, Batch[Tensor]]:
        """Remove and return the oldest batch of each of a ready job's reads."""
        return {name: prefetcher.pop() for name, prefetcher in self._by_job[job_name].items()}

    def peek(self, job_name: str, table: str) -> tuple[Array, Array]:
        """The ids and the `weights_version` of the items that a ready job will next get from a versioned table."""
        prefetcher = next(each for each in self._by_job[job_name].values() if each.table == table)
        versions = prefetcher.versions[0]
        if versions is None:
            raise InputError(f"table {table!r} has no field weights_version, which max_lag needs. Use `unroll_queue`")
        return prefetcher.batches[0].ids, versions

    def env_steps(self, job_name: str) -> int:
        """The run's environment steps when this job's newest batch was sampled."""
        return max((prefetcher.env_steps for prefetcher in self._by_job[job_name].values()), default=0)

    def refill(self) -> None:
        """Take in the batches that have arrived. The owner of the first channel polls that one beforehand."""
        for channel in self._extra_channels:
            channel.poll()
        for prefetcher in self._prefetchers:
            prefetcher.refill()

    def wait(self, seconds: float) -> None:
        """Wait up to `seconds` for a message on the channel of the first read that has no batch."""
        starved = next(prefetcher for prefetcher in self._prefetchers if not prefetcher.batches)
        starved.channel.poll(seconds)

    def close(self) -> None:
        for channel in self._extra_channels:
            channel.close()
