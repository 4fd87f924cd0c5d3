"""Prefetching: the learner requests batches from replay, and moves them to its device, before its jobs need them."""

from collections import deque
from collections.abc import Mapping

from torch import Tensor

from learner.update import TrainingContext
from protocol.interfaces.job import Read
from protocol.messages import Share
from protocol.process.role import RoleContext
from protocol.settings import LearnerSettings
from protocol.tables import Batch, TableSpec
from protocol.transport.channel import Channel
from protocol.transport.routing import Router
from protocol.transport.stream import Stream
from protocol.transport.wire import MAX_OUTSTANDING

# The rate limiter may hold a SAMPLE request for long. Half of each channel stays free for other requests.
MAX_SAMPLES_IN_FLIGHT = MAX_OUTSTANDING // 2
QUEUE_PREFETCH = 2


def prefetch_depth(tables: Mapping[str, TableSpec], lag_is_bounded: bool) -> int:
    """How many batches each read asks for ahead. Each batch that leaves a queue early adds to the policy's lag."""
    if lag_is_bounded:
        return 1
    return QUEUE_PREFETCH if any(spec.order == "queue" for spec in tables.values()) else LearnerSettings.prefetch


class Prefetcher:
    """The batches of all jobs, with one `Stream` for each read. `reads` is keyed by job, and then by the read's name.

    Every stream needs at least one request in flight, so the reads that do not fit `channel` get further channels.
    With several learners, this rank gets its slice of each batch.
    """

    def __init__(
        self,
        reads: Mapping[str, Mapping[str, Read]],
        depth: int,
        context: TrainingContext,
        channel: Channel,
        role_context: RoleContext,
        world: int,
    ) -> None:
        self._context = context
        self._depth = min(depth, max(1, MAX_SAMPLES_IN_FLIGHT // sum(map(len, reads.values()))))
        self._streams: dict[str, dict[str, Stream]] = {job_name: {} for job_name in reads}
        self._batches: dict[Stream, deque[Batch[Tensor]]] = {}  # on the learner's device, oldest first
        self._extra_channels: list[Channel] = []
        launch, start = role_context.incarnation
        for job_name, job_reads in reads.items():
            for index, (read_name, read) in enumerate(job_reads.items()):
                if self._batches and len(self._batches) % MAX_SAMPLES_IN_FLIGHT == 0:
                    channel = Channel(role_context.connect())
                    self._extra_channels.append(channel)
                share = None
                if world > 1:
                    share = Share(f"{launch}-{start}/{job_name}/{index}", 0, role_context.slot, world)
                stream = self._streams[job_name][read_name] = Stream(channel, read.request(share))
                self._batches[stream] = deque()
                stream.ask_ahead(self._depth)

    @property
    def ready_jobs(self) -> dict[str, int]:
        """The jobs that have a batch for every read, each with the total rows of those batches."""
        return {
            name: sum(self._batches[stream][0].rows for stream in streams.values())
            for name, streams in self._streams.items()
            if all(self._batches[stream] for stream in streams.values())
        }

    def pop(self, job_name: str) -> dict[str, Batch[Tensor]]:
        """Remove and return the oldest batch of each of a ready job's reads."""
        batches = {}
        for name, stream in self._streams[job_name].items():
            if isinstance(stream.channel.link, Router) and stream.channel.link.needs_polling:
                stream.channel.poll()
            batches[name] = self._batches[stream].popleft()
        return batches

    def env_steps(self, job_name: str) -> int:
        """The run's environment steps when this job's newest batch was sampled."""
        return max((stream.env_steps for stream in self._streams[job_name].values()), default=0)

    def refill(self) -> None:
        """Give each read that has no batch left all that have arrived, and ask for as many again.

        The owner of the first channel polls that one beforehand.
        """
        for channel in self._extra_channels:
            channel.poll()
        for stream, batches in self._batches.items():
            if not batches:
                while len(batches) < self._depth and stream.arrived:
                    batch = stream.take()
                    stream.ask_ahead(self._depth)
                    batches.append(self._context.to_device(batch))

    def wait(self, seconds: float) -> None:
        """Wait up to `seconds` for a message on the channel of the first read that has no batch."""
        starved = next(stream for stream, batches in self._batches.items() if not batches)
        starved.channel.poll(seconds)

    def close(self) -> None:
        for channel in self._extra_channels:
            channel.close()
