"""One shard's part of a table. Its rate limiter, eviction and draws follow the counts of all the parts."""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from protocol.errors import InputError
from protocol.messages import Part, Sample, Sampled, Sequences, TableStatus
from protocol.process.meters import Rate
from protocol.shards import added
from protocol.tables import TableSpec
from protocol.transport import wire
from protocol.transport.packing import Array, Column
from replay_server.journal import Entry
from replay_server.journalled_table import JournalledTable
from replay_server.shards.counts import SharedCounts, TableCounts
from replay_server.snapshot import TableState
from replay_server.table import EPOCH_SHIFT, Drawn
from replay_server.validation import ValidChunks

# An item's id has its shard above these bits of the shard's epoch.
EPOCH_BITS = 12


class _Stored(NamedTuple):
    """The items of one message: their numbers in this shard, and the first one's place in the whole table."""

    start: int
    stop: int
    place: int


class ShardTable(JournalledTable):
    """The part of shard number `shard`. Each of its messages has a place: the items that all shards had before it."""

    def __init__(
        self,
        name: str,
        spec: TableSpec,
        folder: Path,
        epoch: int,
        random: np.random.Generator,
        shard: int,
        shared: SharedCounts,
    ) -> None:
        self._shard = shard
        self._shared = shared
        self._rows = shared.table(name)
        self._counts = self._rows.read()  # each shard's, as last read
        self._whole = _total(self._counts)
        self._messages: deque[_Stored] = deque()
        self._newest_place = 0
        before_restart = self._counts[shard]
        self._served = before_restart.served
        self._promised = [counts.served for counts in self._counts]  # what `served` will be once all parts are fetched
        self._rates: list[tuple[Rate, Rate]] = []
        super().__init__(name, spec, folder, shard << EPOCH_BITS | epoch % 2**EPOCH_BITS, random, len(self._counts))
        if before_restart.sampled:  # newer than the snapshot
            self._rate_limiter.paid = before_restart.paid
            if self._queue is None:
                self.counters.sampled = before_restart.sampled
        if not spec.fields:
            self._storage.fields = shared.agree_on_fields(name, self._storage.fields)
        self._publish()

    def _resume_rate_limiter(self, state: TableState) -> None:
        self._rate_limiter.paid = state.paid

    def start(self, launching: bool) -> None:
        """Called once all shards have recovered. At a launch, the samples since their last snapshots are unknown."""
        self._refresh()
        if launching and self._shard == 0:
            self._rate_limiter.resume(self._rate_limiter.paid, 0, self._whole.inserted)
            self._publish()
        self._rates = [(Rate(counts.inserted), Rate(counts.sampled)) for counts in self._counts]

    def _publish(self) -> None:
        chunks = self._storage.chunks
        counts = TableCounts(
            inserted=self.inserted,
            size=self.size,
            mass=self._selector.mass,
            sampled=self.counters.sampled,
            paid=self._rate_limiter.paid,
            served=self._served,
            bytes=self._storage.nbytes,
            item_bytes=self._rate_limiter.item_bytes,
            ignored_updates=self.counters.ignored_updates,
            dropped=self.counters.dropped,
            max_priority=self.counters.max_priority,
            first_chunk=chunks.first,
            stop_chunk=chunks.stop,
            newest_place=self._newest_place,
        )
        self._rows.write(self._shard, counts)

    def _refresh(self) -> None:
        """Read all shards' counts, and evict what the others' inserts have pushed out of the table."""
        counts = self._rows.read()
        if counts == self._counts and self._rates:
            return
        self._counts = counts
        self._whole = _total(counts)
        self._rate_limiter.paid_elsewhere = self._whole.paid - counts[self._shard].paid
        if self._queue is not None:
            self._rate_limiter.item_bytes = self._rate_limiter.item_bytes or max(each.item_bytes for each in counts)
        elif self._evict():
            self._publish()
            self._counts = self._rows.read()
            self._whole = _total(self._counts)
        if self._whole.inserted and not self._storage.fields:
            self._storage.fields = self._shared.agree_on_fields(self.name, {})

    def _evict(self) -> bool:
        """Evict the chunks that begin more than a table's capacity before its end. Returns whether there were any."""
        whole, items = self._whole, self._storage.items
        capacity = self.spec.capacity
        if self.spec.max_bytes and whole.bytes:
            capacity = min(capacity, self.spec.max_bytes * whole.size // whole.bytes)
        oldest_place = min(whole.inserted - capacity, max(counts.newest_place for counts in self._counts))
        first = first_kept = items.first
        while self._messages and self._messages[0].place < oldest_place:
            start, stop, place = self._messages[0]
            first_kept = min(stop, start + oldest_place - place)
            if first_kept < stop:
                break
            self._messages.popleft()
        if first_kept <= first:
            return False
        self._storage.shrink(items.stop - first_kept, 0)
        self._selector.forget(first, items.first)
        self._changed = True
        return True

    def maintain(self) -> None:
        self._refresh()
        super().maintain()

    def _level(self) -> tuple[int, int]:
        self._refresh()
        if self._queue is None:
            return self._whole.inserted, self._whole.size
        return self._whole.inserted, sum(self._unpromised())

    def _unpromised(self) -> list[int]:
        """Each shard's queue items, less those in parts that their samplers have yet to fetch."""
        return [
            max(0, counts.size - max(0, promised - counts.served))
            for counts, promised in zip(self._counts, self._promised, strict=True)
        ]

    # Inserts

    def add(self, message: wire.Message, steps: int | None) -> None:
        self._refresh()
        self.counters.max_priority = max(counts.max_priority for counts in self._counts)
        super().add(message, steps)
        self._publish()

    def _validate(self, arrays: Mapping[str, Column]) -> ValidChunks:
        if not self._storage.fields:
            self._storage.fields = self._shared.agree_on_fields(self.name, super()._validate(arrays).fields)
        return super()._validate(arrays)

    def _next_place(self) -> int | None:
        return self._whole.inserted

    def _fill(self, incoming: ValidChunks) -> float:
        own = self._counts[self._shard]
        elsewhere = (self._whole.size - own.size) / self.spec.capacity
        if self.spec.max_bytes:
            elsewhere = max(elsewhere, (self._whole.bytes - own.bytes) / self.spec.max_bytes)
        return super()._fill(incoming) + elsewhere

    def _store(self, sender: wire.Header, incoming: ValidChunks, entry: Entry) -> None:
        start = self.inserted
        super()._store(sender, incoming, entry)
        if self._queue is None:
            place = start if entry.place is None else entry.place  # None from before the table was divided
            self._messages.append(_Stored(start, self.inserted, place))
            self._newest_place = place + int(incoming.items[:-1].sum())

    # Samples

    def check(self, request: Sample) -> None:
        part = request.part
        if part and not (part.shard == self._shard and part.start < part.stop <= request.total):
            raise InputError(f"shard {self._shard} cannot give this part of a batch of {request.total:,}")
        if self._shard and not (part or request.sequences):
            raise InputError("only the first shard divides a batch")
        super().check(replace(request, part=None) if part else request)

    def wait_reason(self, request: Sample) -> str | None:
        if not request.part:
            return super().wait_reason(request)
        self._refresh()
        needed = 1 if self._queue is None else request.part.stop - request.part.start
        return f"shard {self._shard} has {self.size} of {needed} items" if self.size < needed else None

    def draw(self, request: Sample) -> Drawn:
        """Draw this shard's part, by the counts that `wait_reason` has just read."""
        if request.sequences:
            return self._draw_sequences_in_turn(request, request.sequences)
        if part := request.part:
            return self._draw_items(request, part.start, part.stop, part.chance)._replace(admitted=0)
        own, *others = self._divide(request.total)
        drawn = self._draw_items(request, own.start, own.stop, own.chance)
        drawn.body.size = min(self._whole.size, self.spec.capacity) if self._queue is None else self._whole.size
        drawn.body.parts = [part for part in others if part.stop > part.start]
        return drawn._replace(admitted=request.total)

    def _divide(self, total: int) -> list[Part]:
        """Divide a batch among the shards, as independent draws from the whole table would fall."""
        if self._queue is None:
            chances = [counts.mass / self._whole.mass for counts in self._counts]
            sizes = self._random.multinomial(total, chances)
        else:
            chances = [1.0] * len(self._counts)
            sizes = self._random.multivariate_hypergeometric(self._unpromised(), total)
        bounds = [0, *sizes.cumsum().tolist()]
        return [Part(shard, bounds[shard], bounds[shard + 1], chance) for shard, chance in enumerate(chances)]

    def _sequences_wait_reason(self, part: Sequences) -> str | None:
        if self._holders(part):
            return None
        chunks = self._whole.stop_chunk - self._whole.first_chunk
        return f"is waiting for a sequence for each rank: it has {chunks}, and none for rank {part.rank}"

    def _holders(self, part: Sequences) -> list[int]:
        """The shards that have a sequence for this rank. Each starts to deal its chunks at another rank."""
        if self._queue is not None:
            return [shard for shard, counts in enumerate(self._counts) if counts.size]
        return [
            shard
            for shard, counts in enumerate(self._counts)
            if (part.rank - shard - counts.first_chunk) % part.world < counts.stop_chunk - counts.first_chunk
        ]

    def _draw_sequences_in_turn(self, request: Sample, part: Sequences) -> Drawn:
        """A pass goes through the shards in order, and a queue's sampler moves on to the next after each batch."""
        holders = self._holders(part)
        later = [shard for shard in holders if shard > self._shard]
        next_shard = (later or holders)[0]
        if self._shard not in holders:
            return Drawn(Sampled(self._whole.size, 0, next_shard=next_shard), [{}], 0, 0, lambda: None)
        drawn = self._draw_sequences(request, Sequences((part.rank - self._shard) % part.world, part.world))
        body = drawn.body
        body.size = self._whole.size
        body.next_shard = next_shard if body.sweep_end or self._queue is not None else self._shard
        body.sweep_end = body.sweep_end and not later
        return drawn

    def delivered(self, drawn: Drawn, loans: Sequence[Hashable]) -> None:
        # By the counts from before the reply. In newer ones a part may be served already, and would count twice.
        for part in drawn.body.parts:
            outstanding = max(self._promised[part.shard], self._counts[part.shard].served)
            self._promised[part.shard] = outstanding + part.stop - part.start
        super().delivered(drawn, loans)
        if not drawn.admitted:
            self._served += drawn.items
        self._publish()

    def keep(self, loan: Hashable) -> None:
        super().keep(loan)
        self._publish()

    def give_back(self, loan: Hashable) -> None:
        super().give_back(loan)
        # Its other parts may never be fetched. If this frees too much, a later batch is divided a second time.
        self._promised = [0] * len(self._counts)
        self._publish()

    # Updates and status

    def update(self, arrays: Mapping[str, Column]) -> int:
        self._refresh()
        ignored = super().update(arrays)
        self._publish()
        return ignored

    def _count_own(self, ids: Array) -> int:
        shards = ids >> (EPOCH_SHIFT + EPOCH_BITS)
        return int(np.count_nonzero(shards % len(self._counts) == self._shard))

    def status(self) -> TableStatus:
        """The whole table's status. Another shard may not have evicted yet what it will never give again."""
        whole = reduce(added, self.parts())
        return whole if self._queue is not None else replace(whole, size=min(whole.size, whole.capacity))

    def parts(self) -> list[TableStatus]:
        """The status of each shard's part."""
        credit = self.credit
        return [
            TableStatus(
                size=counts.size,
                capacity=self.spec.capacity,
                min_size=self.spec.min_size,
                inserted=counts.inserted,
                sampled=counts.sampled,
                credit=credit,
                bytes=counts.bytes,
                ignored_updates=counts.ignored_updates,
                dropped=counts.dropped,
                inserts_per_second=inserts.measure(counts.inserted),
                samples_per_second=samples.measure(counts.sampled),
                fields=self._storage.fields,
                cut=self.spec.cut,
            )
            for counts, (inserts, samples) in zip(self._counts, self._rates, strict=True)
        ]


def _total(counts: Sequence[TableCounts]) -> TableCounts:
    return TableCounts._make(map(sum, zip(*counts, strict=True)))
