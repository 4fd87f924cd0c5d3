"""The rate limiter: when a table may be sampled, and how many more items it wants. Compare Reverb's RateLimiter.

No sample is served until `inserted >= min_size`. With `samples_per_insert`, the writers' lead, in items, is

    lead = inserted - min_size - sampled / samples_per_insert

and the rate limiter keeps

    -slack <= lead <= slack

A sampler waits while its batch would take the lead below -slack. Writers have `slack - lead` items of credit, and stop
by themselves when it runs out: the server stores what arrives, so they may overshoot.

A queue has no ratio. Its samplers wait for a full batch, and its writers' credit is its free room.
"""

import math

from protocol.messages import UNLIMITED
from protocol.tables import TableSpec

# Writers that were told of the same credit overshoot it together, and a queue stores all that they send. To protect
# the server it refuses them once it is both QUEUE_HEADROOM times its limit and QUEUE_SPARE_BYTES above it.
QUEUE_HEADROOM = 16
QUEUE_SPARE_BYTES = 2**30


class RateLimiter:
    """One table's rate limiter. `inserted` is always the items ever inserted, and `size` those that can be drawn."""

    def __init__(self, spec: TableSpec) -> None:
        self._spec = spec
        # sampled / samples_per_insert, summed batch by batch, so that a resumed run may change its ratio.
        self.paid = 0.0
        self.paid_elsewhere = 0.0  # the same for the batches that other shards admitted
        self.item_bytes = 0.0  # the mean size of a queue's items. 0 until it has had one
        self._awaited_batch = 0  # the largest batch size that a sampler is waiting for the queue to reach

    def _queue_limit(self, inserted: int) -> int:
        """The number of unread items at which a queue's credit is 0."""
        spec = self._spec
        if not spec.max_bytes:
            return spec.capacity
        fitting = int(spec.max_bytes / self.item_bytes) if self.item_bytes else 1
        # With a limit below min_size or a sampler's batch, writers and samplers would wait for each other for ever.
        needed = max(1, self._awaited_batch, spec.min_size if inserted < spec.min_size else 0)
        return min(spec.capacity, max(fitting, needed))

    def overrun(self, inserted: int, size: int) -> bool:
        """Whether writers have ignored a queue's credit for so long that it must refuse them."""
        limit = self._queue_limit(inserted)
        return size > QUEUE_HEADROOM * limit and (size - limit) * self.item_bytes > QUEUE_SPARE_BYTES

    def _lead(self, inserted: int) -> float:
        return inserted - self._spec.min_size - self.paid - self.paid_elsewhere

    def credit(self, inserted: int, size: int) -> int:
        """How many more items writers should send."""
        if self._spec.order == "queue":
            return self._queue_limit(inserted) - size
        if self._spec.samples_per_insert:
            return math.ceil(self._spec.slack - self._lead(inserted))
        return UNLIMITED

    def wait_reason(self, inserted: int, size: int, count: int, passive: bool) -> str | None:
        """Why `count` items cannot be sampled yet, or None if they can. A `passive` read ignores the ratio."""
        spec = self._spec
        if size < count:
            self._awaited_batch = max(self._awaited_batch, count)
        # Inserts are compared, and not the size, which evicting a whole chunk can take below min_size again.
        if inserted < spec.min_size or not size:
            return f"is waiting for its minimum size: it has {size} of {spec.min_size} items"
        if spec.order == "queue" and size < count:
            return f"is waiting for its queue to fill: it has {size} of {count} items"
        if spec.samples_per_insert and not passive:
            short = math.ceil(count / spec.samples_per_insert - spec.slack - self._lead(inserted))
            if short > 0:
                return f"is held back by samples_per_insert: it has {inserted} of {inserted + short} inserts"
        return None

    def resume(self, paid: float, inserted_then: int, inserted: int) -> None:
        """Continue from a snapshot, taken at `inserted_then` items, that knows nothing of later samples.

        Writers were held to their slack meanwhile, so any lead beyond it must have been sampled. Without this, a crash
        would stop the writers for as long as the snapshot was old.
        """
        self.paid = paid
        self.paid += max(0.0, self._lead(inserted) - max(self._spec.slack, self._lead(inserted_then)))

    def record_sample(self, inserted: int, count: int) -> None:
        """Count a delivered batch of `count` items against the writers' lead."""
        if count >= self._awaited_batch:
            self._awaited_batch = 0
        if self._spec.samples_per_insert:
            self.paid += count / self._spec.samples_per_insert
        else:  # keep the lead at 0, in case a resumed run turns the ratio on
            self.paid = inserted - self._spec.min_size - self.paid_elsewhere
