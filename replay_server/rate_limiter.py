"""The gate and the ratio: when a table may be sampled, and how much more it wants."""

import math

from protocol.messages import UNLIMITED
from protocol.tables import TableSpec

# Writers that were told of the same credit overshoot it together, and a queue stores all that they send. Only
# when it is both this many times too full, and this many bytes, does it refuse them to protect the server.
QUEUE_HEADROOM = 16
QUEUE_SPARE_BYTES = 2**30


class RateLimiter:
    """Writers lead by the items past the gate that sampling has not yet paid for.

    Samplers wait while the lead would fall below -slack, and writers while it is above +slack.
    """

    def __init__(self, spec: TableSpec) -> None:
        self._spec = spec
        # In items, not samples, so that a resumed run may change its ratio.
        self.paid = 0.0
        self.item_bytes = 0.0  # the mean size of a queue's items. 0 until it has had one
        self._wanted = 0  # the batch that a sampler last found the queue too short for

    def _queue_limit(self, inserted: int) -> int:
        """How many unread items a queue asks for."""
        spec = self._spec
        if not spec.max_bytes:
            return spec.capacity
        fitting = int(spec.max_bytes / self.item_bytes) if self.item_bytes else 1
        # Below the gate or a sampler's batch, writers and samplers would wait for each other for ever.
        needed = max(1, self._wanted, spec.min_size if inserted < spec.min_size else 0)
        return min(spec.capacity, max(fitting, needed))

    def overrun(self, inserted: int, size: int) -> bool:
        """Whether writers have ignored a queue's credit for so long that it must refuse them."""
        limit = self._queue_limit(inserted)
        return size > QUEUE_HEADROOM * limit and (size - limit) * self.item_bytes > QUEUE_SPARE_BYTES

    def _lead(self, inserted: int) -> float:
        return inserted - self._spec.min_size - self.paid

    def credit(self, inserted: int, size: int) -> int:
        """How many more items writers should send."""
        if self._spec.order == "queue":
            return self._queue_limit(inserted) - size
        if self._spec.samples_per_insert:
            return math.ceil(self._spec.slack - self._lead(inserted))
        return UNLIMITED

    def obstacle(self, inserted: int, size: int, count: int, passive: bool) -> str | None:
        """Why `count` items cannot be drawn now, or None."""
        spec = self._spec
        if size < count:
            self._wanted = max(self._wanted, count)
        # Once open the gate stays so, although evicting a whole chunk can take the size below it.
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
        """From a snapshot, which knows nothing of later samples. Writers were held to their slack meanwhile, so the
        items beyond it are taken as paid for. Else a crash would stop the writers for as long as the snapshot was old.
        """
        self.paid = paid
        self.paid += max(0.0, self._lead(inserted) - max(self._spec.slack, self._lead(inserted_then)))

    def pay(self, inserted: int, count: int) -> None:
        if count >= self._wanted:
            self._wanted = 0
        if self._spec.samples_per_insert:
            self.paid += count / self._spec.samples_per_insert
        else:
            self.paid = inserted - self._spec.min_size
