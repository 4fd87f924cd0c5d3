"""A replay table in memory: its storage, a selector that picks items, and a rate limiter that says when.

`journalled_table.py` adds the part that keeps a table on disk.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from protocol.errors import InputError
from protocol.messages import Sample, Sampled, Sequences, TableStatus
from protocol.process.meters import Rate
from protocol.tables import TableSpec
from protocol.transport import wire
from protocol.transport.packing import Array, Column
from replay_server import rate_limiter
from replay_server.deduplicator import Deduplicator
from replay_server.journal import Entry
from replay_server.queue import QueueSelector
from replay_server.rate_limiter import RateLimiter
from replay_server.selectors import Draw, PrioritizedSelector, UniformSelector
from replay_server.snapshot import Counters
from replay_server.storage import Position, Storage, column_key
from replay_server.sweep import SequencePasses, SweepSelector, count_fitting, own_chunks
from replay_server.validation import (
    ValidChunks,
    check_fits,
    check_unrolls,
    validate_chunks,
    validate_priorities,
    validate_rewrite,
    validate_vector,
    validate_windows,
)

# The id that a client sees has the server's epoch in its high bits and the item's number in its low ones. After a
# power cut a number may be given to another item, and the epoch keeps a late update from reaching that one.
EPOCH_SHIFT = 44
SELECTORS = {
    "uniform": UniformSelector,
    "priority": PrioritizedSelector,
    "queue": QueueSelector,
    "sweep": SweepSelector,
}


class Drawn(NamedTuple):
    """A batch that has been read from storage, but counts as sampled only once it is `Table.delivered`."""

    body: Sampled
    slices: list[dict[str, Column]]  # a reply's arrays for each rank
    items: int
    admitted: int  # items for the rate limiter to count. The first shard counts those of all a batch's parts
    advance: Callable[[], None]  # moves a shuffled pass past these items
    queue_items: Array | None = None  # the items' numbers, if they come from a queue
    start: int = 0  # the first item's position in the whole draw, which says whose slice it is in


class Table:
    """Stores chunks, draws batches, and takes updates. Items are numbered from 0 in the order of their insertion."""

    def __init__(self, name: str, spec: TableSpec, epoch: int, random: np.random.Generator) -> None:
        self.name = name
        self.spec = spec
        self.counters = Counters()
        self._epoch = epoch
        self._random = random
        self._rate_limiter = RateLimiter(spec)
        self._deduplicator = Deduplicator()
        self._rewritten: set[str] = set()  # fields that `update` has changed, so that a snapshot must hold them
        self._changed = False  # since the last snapshot
        self._insert_rate = Rate()
        self._sample_rate = Rate()
        self._start_at(Position())

    def _start_at(self, position: Position) -> None:
        """Begin with empty storage, whose first row and item get the numbers in `position`."""
        self._storage = Storage(self.spec.fields, position)
        self._selector = SELECTORS[self.spec.order](self.spec, self._storage.items, self._random)
        self._queue = self._selector if isinstance(self._selector, QueueSelector) else None
        self._passes = SequencePasses(self._storage.chunks, self._random)

    @property
    def size(self) -> int:
        """The number of items that can be drawn."""
        return len(self._storage.items if self._queue is None else self._queue)

    @property
    def inserted(self) -> int:
        return self._storage.items.stop

    @property
    def credit(self) -> int:
        """How many more items the rate limiter wants from writers."""
        return self._rate_limiter.credit(*self._level())

    def _level(self) -> tuple[int, int]:
        """The `inserted` and the `size` that the rate limiter goes by."""
        return self.inserted, self.size

    def _validate(self, arrays: Mapping[str, Column]) -> ValidChunks:
        """Check that the table can take these chunks. Raises TimeoutError if writers have overrun a queue."""
        if self._queue is not None and self._rate_limiter.overrun(*self._level()):
            raise TimeoutError(
                f"queue {self.name!r} holds {self._level()[1]:,} unread items, far past its limit, and takes no more "
                "until some are sampled. Send only while it has credit, or use fewer writers or smaller messages"
            )
        incoming = validate_chunks(arrays, self._storage.fields, self.counters.max_priority)
        check_fits(incoming, self.spec)
        check_unrolls(incoming, self.spec.cut)
        return incoming

    def _fill(self, incoming: ValidChunks) -> float:
        """The fraction of the table's nearer limit that is used once these chunks are stored."""
        fill = (len(self._storage.items) + int(incoming.items.sum())) / self.spec.capacity
        if self.spec.max_bytes:
            fill = max(fill, (self._storage.nbytes + int(incoming.nbytes.sum())) / self.spec.max_bytes)
        return fill

    def _store(self, sender: wire.Header, incoming: ValidChunks, entry: Entry) -> None:
        """Append chunks, evict what no longer fits, and tell the selector."""
        storage, items, spec = self._storage, self._storage.items, self.spec
        first, stop = items.first, items.stop
        storage.append(incoming, self._fill(incoming))
        if self._queue is not None:
            self._rate_limiter.item_bytes = storage.item_bytes
        else:
            storage.shrink(spec.capacity, spec.max_bytes)
        self._selector.forget(first, min(items.first, stop))
        self._selector.reprioritize(np.arange(max(items.first, stop), items.stop))
        self._deduplicator.add(sender.client, sender.id)
        self.counters.env_steps = entry.env_steps
        self.counters.max_priority = max(self.counters.max_priority, float(incoming.priority.max()))
        self._changed = True

    def check(self, request: Sample) -> None:
        """Refuse a read that can never be served. Its fields are checked once the table has some."""
        if request.part:
            raise InputError(f"table {self.name!r} is not divided among shards, so a batch has no parts")
        if request.passive and self.spec.order == "queue":
            raise InputError(f"{self.name!r} is a queue, so it has no passive reads")
        if not (request.passive or request.sequences):
            self.spec.check_batch(self.name, request.total)
        if self._storage.fields:
            validate_windows(self._storage.fields, request, request.total)

    def wait_reason(self, request: Sample) -> str | None:
        """Why this request cannot be served yet, as a sentence for its timeout error. None if it can be."""
        part = request.sequences
        wait_reason = self._rate_limiter.wait_reason(*self._level(), 1 if part else request.total, request.passive)
        if part and not wait_reason:
            wait_reason = self._sequences_wait_reason(part)
        return f"table {self.name!r} {wait_reason}" if wait_reason else None

    def _sequences_wait_reason(self, part: Sequences) -> str | None:
        chunks = self._storage.chunks
        if self._queue is not None or own_chunks(chunks, part):
            return None
        return f"is waiting for a sequence for each rank: it has {len(chunks)} of {part.world}"

    def draw(self, request: Sample) -> Drawn:
        """Select and read a batch, with one slice for each rank. Nothing is used up until it is `delivered`."""
        if request.sequences:
            return self._draw_sequences(request, request.sequences)
        return self._draw_items(request, 0, request.total)

    def _draw_items(self, request: Sample, start: int, stop: int, chance: float = 1.0) -> Drawn:
        """Draw the batch's positions from `start` up to `stop`. `chance` is that of one draw falling on this shard."""
        windows = validate_windows(self._storage.fields, request, request.total)
        world = request.total // request.count
        if start == stop:  # a shard that has no part in the batch, and perhaps no items
            items, probability, sweep_end = Draw(np.zeros(0, np.int64), np.zeros(0))
        elif request.passive and self.spec.order == "sweep":
            # A passive reader must not take items out of the other samplers' pass.
            items, probability, sweep_end = UniformSelector.draw(self._selector, request.total)
        else:
            items, probability, sweep_end = self._selector.draw(stop - start)
        probability *= chance
        slices = []
        for rank in range(world):
            own = slice((rank - start) % world, None, world)
            arrays = self._storage.read(items[own], windows) if len(items) else {}
            slices.append({"ids": items[own] | self._epoch << EPOCH_SHIFT, "probability": probability[own], **arrays})
        least_probability = float(probability.min()) if request.share and len(items) else None
        divisible = self.spec.order in ("uniform", "priority") and not self.spec.samples_per_insert
        body = Sampled(self.size, 0, sweep_end, least_probability, divisible=divisible)
        queue_items = None if self._queue is None else items
        return Drawn(body, slices, len(items), len(items), self._selector.delivered, queue_items, start)

    def _draw_sequences(self, request: Sample, part: Sequences) -> Drawn:
        """Draw whole chunks, up to a budget of `request.count` rows."""
        chunks = self._storage.chunks
        budget = request.count
        if self._queue is not None:
            ids, queue_items = self._oldest_chunks(self._queue, budget)
            first_items = queue_items[queue_items.searchsorted(chunks.take("item_start", ids))]
            count = len(queue_items)
            sweep_end = False
            advance = self._selector.delivered
        else:
            ids, sweep_end, advance = self._passes.draw(part, budget)
            first_items = np.maximum(chunks.take("item_start", ids), self._storage.items.first)
            count = int((chunks.take("item_stop", ids) - first_items).sum())
            queue_items = None
        lengths = chunks.take("row_stop", ids) - chunks.take("row_start", ids)
        windows = validate_windows(self._storage.fields, request, int(lengths.sum()))
        arrays: dict[str, Column] = {
            "ids": first_items | self._epoch << EPOCH_SHIFT,
            "probability": np.ones(len(ids)),
            "lengths": lengths,
            **self._storage.read_chunks(ids, lengths, windows),
        }
        body = Sampled(self.size, 0, sweep_end, sequences=len(ids), rows=int(lengths.sum()))
        return Drawn(body, [arrays], count, count, advance, queue_items)

    def _oldest_chunks(self, queue: QueueSelector, budget: int) -> tuple[Array, Array]:
        """The oldest chunks with unread items that fit a budget of rows, and those items."""
        chunks = self._storage.chunks
        ids = np.unique(self._storage.items.take("chunk", queue.oldest(min(len(queue), budget))))
        ids = ids[: count_fitting(chunks, ids, budget)]
        return ids, queue.oldest(queue.count_before(chunks.at("item_stop", int(ids[-1]))))

    def delivered(self, drawn: Drawn, loans: Sequence[Hashable]) -> None:
        """Count a batch as sampled, now that its reply has been sent.

        Each rank's slice of a queue stays stored, under its key in `loans`, until `keep` or `give_back`.
        """
        drawn.advance()
        self.counters.sampled += drawn.items
        if drawn.admitted:
            self._rate_limiter.record_sample(self._level()[0], drawn.admitted)
        self._changed = True
        if self._queue is None or drawn.queue_items is None or not drawn.items:
            return
        self._queue.take(drawn.items)
        for rank, loan in enumerate(loans):
            self._queue.lend(loan, drawn.queue_items[(rank - drawn.start) % len(loans) :: len(loans)])
        # Items leave memory oldest first, so a loan that is never settled would keep all later items in memory.
        too_old = self._queue.next - drawn.items - int(rate_limiter.QUEUE_SPARE_BYTES / self._rate_limiter.item_bytes)
        if self._storage.items.first < too_old:
            self._queue.write_off_before(too_old)
            self._storage.evict_items_before(self._queue.first_needed)

    def keep(self, loan: Hashable) -> None:
        """The sampler has read these queue items, so they may be evicted."""
        if self._queue is not None:
            self._queue.keep(loan)
            self._storage.evict_items_before(self._queue.first_needed)
            self._changed = True

    def give_back(self, loan: Hashable) -> None:
        """The sampler did not read these queue items, so they return to the front of the queue."""
        if self._queue is not None:
            returned, lost = self._queue.give_back(loan)
            self.counters.sampled -= returned
            self.counters.dropped += lost
            self._changed = True

    def update(self, arrays: Mapping[str, Column]) -> int:
        """Give items new priorities or field values. Returns how many ids were evicted or drawn before a restart."""
        ids = validate_vector(arrays, "ids", "iu").astype(np.int64)
        priority = validate_priorities(arrays, len(ids)) if "priority" in arrays else None
        columns = {
            name.removeprefix("row/"): validate_rewrite(
                self._storage.fields, name.removeprefix("row/"), column, len(ids)
            )
            for name, column in arrays.items()
            if name not in ("ids", "priority")
        }
        ring = self._storage.items
        items = ids - (self._epoch << EPOCH_SHIFT)
        live = (items >= ring.first) & (items < ring.stop)
        items = items[live]
        if len(items) and priority is not None:
            ring.put("priority", items, priority[live])
            self._selector.reprioritize(items)
            self.counters.max_priority = max(self.counters.max_priority, float(priority[live].max()))
        if len(items):
            for name, column in columns.items():
                self._storage.rows.put(column_key(name), ring.take("row", items), column[live])
                self._rewritten.add(name)
        ignored = self._count_own(ids) - len(items)
        self.counters.ignored_updates += ignored
        self._changed = True
        return ignored

    def _count_own(self, ids: Array) -> int:
        """How many of these ids are not another shard's to update."""
        return len(ids)

    def status(self) -> TableStatus:
        return TableStatus(
            size=self.size,
            capacity=self.spec.capacity,
            min_size=self.spec.min_size,
            inserted=self.inserted,
            sampled=self.counters.sampled,
            credit=self.credit,
            bytes=self._storage.nbytes,
            ignored_updates=self.counters.ignored_updates,
            dropped=self.counters.dropped,
            inserts_per_second=self._insert_rate.measure(self.inserted),
            samples_per_second=self._sample_rate.measure(self.counters.sampled),
            fields=self._storage.fields,
            cut=self.spec.cut,
        )
