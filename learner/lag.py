"""The learner's side of `Algorithm.max_lag`. replay_server/admission.py explains how actors are held to the bound."""

import math
import time
from collections.abc import Mapping
from statistics import fmean

from protocol.algorithm import Job
from protocol.lag import BoundLag
from protocol.transport.channel import Channel
from protocol.transport.client import ignore
from protocol.transport.packing import Array

# After a restart of the server, how long several ranks wait for a batch before they suspect that a slice was lost.
LOST_SLICE_SECONDS = 2.0


class LagBound:
    """Tells the server how far the queues are used, and finds batches that are too old. Only rank 0 has one.

    Lag is counted in steps of the job `job_name`, which reads the queues. `max_lags` is keyed by table.
    """

    def __init__(self, job_name: str, job: Job, max_lags: Mapping[str, int], channel: Channel, world: int) -> None:
        self.job_name = job_name
        self._max_lag = min(max_lags.values())
        self._channel = channel
        self._world = world
        self._batch_sizes = {
            read.table: math.ceil(read.count / world) * world for read in job.reads.values() if read.table in max_lags
        }
        self._last_ids: dict[str, int] = {}  # by table: the newest item that was trained on or skipped
        self._steps_of_version: dict[int, int] = {}  # the job's step count at each recent publication, oldest first
        self._sent_at = time.monotonic()
        self._epoch = 0
        self._slices_in_doubt = False

    def published(self, version: int, steps: int) -> None:
        """Record the version that the server gave to the weights after `steps` steps."""
        self._steps_of_version[version] = steps

    def oldest_version(self, steps: int) -> float:
        """The oldest version of weights whose unrolls may be used after `steps` steps.

        Versions from before this learner started are too old: a checkpoint does not say how they relate to it.
        """
        for version, steps_then in list(self._steps_of_version.items()):
            if steps - steps_then <= self._max_lag:
                return version
            del self._steps_of_version[version]
        return math.inf

    def measure(self, versions: Array, steps: int) -> float:
        """The mean lag, after `steps` steps, of unrolls that were played by these versions of the weights."""
        return fmean(steps - self._steps_of_version.get(version, steps) for version in versions.tolist())

    def used(self, last_ids: Mapping[str, int]) -> None:
        """Record the id of the newest item in each table's batch, over all ranks.

        A batch can be older than the one before it: a restarted server may give out items a second time.
        """
        self._last_ids = {table: max(last, self._last_ids.get(table, 0)) for table, last in last_ids.items()}

    def send(self) -> None:
        """Let the actors play on. The weights of the newest step must have been sent before."""
        for table, batch_size in self._batch_sizes.items():
            request = BoundLag(table, batch_size, self._max_lag, self._last_ids.get(table))
            self._channel.send(request, on_reply=ignore)
        self._sent_at = time.monotonic()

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
