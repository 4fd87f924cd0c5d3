"""The gate and the ratio: when a table may be sampled, and how much more it wants."""

import math

from protocol.messages import UNLIMITED
from protocol.tables import TableSpec


class Flow:
    """Writers lead by the items past the gate that sampling has not yet paid for.

    Samplers wait while the lead would fall below -slack, and writers while it is above +slack.
    """

    def __init__(self, spec: TableSpec) -> None:
        self._spec = spec
        # In items, not samples, so that a resumed run may change its ratio.
        self.paid = 0.0

    def _lead(self, inserted: int) -> float:
        return inserted - self._spec.min_size - self.paid

    def credit(self, inserted: int, size: int) -> int:
        """How many more items writers should send."""
        if self._spec.order == "queue":
            return self._spec.capacity - size
        if self._spec.samples_per_insert:
            return math.ceil(self._spec.slack - self._lead(inserted))
        return UNLIMITED

    def obstacle(self, inserted: int, size: int, count: int, passive: bool) -> str | None:
        """Why `count` items cannot be drawn now, or None."""
        spec = self._spec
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
        if self._spec.samples_per_insert:
            self.paid += count / self._spec.samples_per_insert
        else:
            self.paid = inserted - self._spec.min_size
