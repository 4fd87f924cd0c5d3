"""A table: storage, an order and flow control, kept in step with a journal."""

import copy
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from protocol.errors import InputError
from protocol.messages import Sample, Sampled, Sequences, TableStatus
from protocol.meters import Rate
from protocol.tables import TableSpec
from protocol.transport import wire
from protocol.transport.packing import Array, Column
from replay_server import journal, rate_limiter, snapshot
from replay_server.deduplicator import Deduplicator
from replay_server.journal import Entry, Journal
from replay_server.queue import Queue
from replay_server.rate_limiter import RateLimiter
from replay_server.selectors import Prioritized, Uniform
from replay_server.sequences import SequencePasses, fitting, own_chunks
from replay_server.snapshot import Snapshot, TableState, Tally
from replay_server.storage import Position, Storage, column_key
from replay_server.sweep import Sweep
from replay_server.validation import Validator, admit, check_fits, priorities, rewritable, vector, windows_of

# An id is the server's epoch above the item's number. A power cut can hand a number out again.
EPOCH_SHIFT = 44
ORDERS = {"uniform": Uniform, "priority": Prioritized, "queue": Queue, "sweep": Sweep}

log = logging.getLogger("repertory.replay")


class Drawn(NamedTuple):
    body: Sampled
    slices: list[dict[str, Column]]  # a reply's arrays for each rank
    items: int
    move_on: Callable[[], None]
    queue_items: Array | None = None  # their numbers


class Table:
    def __init__(self, name: str, spec: TableSpec, folder: Path, epoch: int, random: np.random.Generator) -> None:
        self.name, self.spec = name, spec
        self.tally = Tally()
        self._epoch, self._random = epoch, random
        self._flow = RateLimiter(spec)
        self._receipts = Deduplicator()
        self._rewritten: set[str] = set()
        self._changed = False
        self._start_at(Position())
        self._journal = Journal(folder, spec)
        if saved := self._journal.read_snapshot():
            self._recover(saved)
        self._save()
        self._journal.wait()
        self._inserts, self._samples = Rate(self.inserted), Rate(self.tally.sampled)

    def _start_at(self, position: Position) -> None:
        self._storage = Storage(self.spec.fields, position)
        self._order = ORDERS[self.spec.order](self.spec, self._storage.items, self._random)
        self._queue = self._order if isinstance(self._order, Queue) else None
        self._passes = SequencePasses(self._storage.chunks, self._random)

    @property
    def size(self) -> int:
        """The items that can be drawn."""
        return len(self._storage.items if self._queue is None else self._queue)

    @property
    def inserted(self) -> int:
        return self._storage.items.stop

    @property
    def credit(self) -> int:
        return self._flow.credit(self.inserted, self.size)

    def add(self, message: wire.Message, steps: int | None) -> None:
        """Raises TimeoutError if the table is a queue that its writers have overrun."""
        sender = message.header
        if self._receipts.has(sender.client, sender.id):
            return
        if self._queue is not None and self._flow.overrun(self.inserted, self.size):
            raise TimeoutError(
                f"queue {self.name!r} holds {self.size:,} unread items, far past its limit, and takes no more until "
                "some are sampled. Send only while it has credit, or use fewer writers or smaller messages"
            )
        intake = admit(message.arrays, self._storage.fields, self.tally.max_priority)
        check_fits(intake, self.spec)
        steps = int(intake.items.sum()) if steps is None else steps
        entry = Entry(journal.FORMAT, self._storage.position, self.tally.env_steps + steps)
        self._journal.append(sender, entry, intake.arrays())
        self._store(sender, entry, intake)

    def _store(self, sender: wire.Header, entry: Entry, intake: Validator) -> None:
        storage, items, spec = self._storage, self._storage.items, self.spec
        first, stop = items.first, items.stop
        fill = (len(items) + intake.items.sum()) / spec.capacity
        if spec.max_bytes:
            fill = max(fill, (storage.nbytes + intake.nbytes.sum()) / spec.max_bytes)
        storage.append(intake, fill)
        if self._queue is not None:
            self._flow.item_bytes = storage.item_bytes
        else:
            storage.shrink(spec.capacity, spec.max_bytes)
        self._order.forget(first, min(items.first, stop))
        self._order.reprioritize(np.arange(max(items.first, stop), items.stop))
        self._receipts.add(sender.client, sender.id)
        self.tally.env_steps = entry.env_steps
        self.tally.max_priority = max(self.tally.max_priority, float(intake.priority.max()))
        self._changed = True

    def check(self, request: Sample) -> None:
        """Refuse a read that can never be served. Its fields are checked once the table has some."""
        if request.passive and self.spec.order == "queue":
            raise InputError(f"{self.name!r} is a queue, so it has no passive reads")
        if not (request.passive or request.sequences):
            self.spec.check_batch(self.name, request.total)
        if self._storage.fields:
            windows_of(self._storage.fields, request, request.total)

    def obstacle(self, request: Sample) -> str | None:
        part, chunks = request.sequences, self._storage.chunks
        obstacle = self._flow.obstacle(self.inserted, self.size, 1 if part else request.total, request.passive)
        if part and not obstacle and self.spec.order != "queue" and not own_chunks(chunks, part):
            obstacle = f"is waiting for a sequence for each rank: it has {len(chunks)} of {part.world}"
        return obstacle and f"table {self.name!r} {obstacle}"

    def draw(self, request: Sample) -> Drawn:
        """It counts once it is `delivered`."""
        if request.sequences:
            return self._draw_sequences(request, request.sequences)
        windows, world = windows_of(self._storage.fields, request, request.total), request.total // request.count
        # A passive reader must not take items out of the others' pass.
        draw = Uniform.draw if request.passive and self.spec.order == "sweep" else type(self._order).draw
        items, probability, sweep_end = draw(self._order, request.total)
        slices = [
            {
                "ids": items[rank::world] | self._epoch << EPOCH_SHIFT,
                "probability": probability[rank::world],
                **self._storage.read(items[rank::world], windows),
            }
            for rank in range(world)
        ]
        body = Sampled(self.size, 0, sweep_end, float(probability.min()) if request.share else None)
        return Drawn(body, slices, len(items), self._order.delivered, None if self._queue is None else items)

    def _draw_sequences(self, request: Sample, part: Sequences) -> Drawn:
        chunks, budget = self._storage.chunks, request.count
        if self._queue is not None:
            ids, queue_items = self._oldest_chunks(self._queue, budget)
            first_items = queue_items[queue_items.searchsorted(chunks.take("item_start", ids))]
            count, sweep_end, move_on = len(queue_items), False, self._order.delivered
        else:
            ids, sweep_end, move_on = self._passes.draw(part, budget)
            first_items = np.maximum(chunks.take("item_start", ids), self._storage.items.first)
            count, queue_items = int((chunks.take("item_stop", ids) - first_items).sum()), None
        lengths = chunks.take("row_stop", ids) - chunks.take("row_start", ids)
        arrays: dict[str, Column] = {
            "ids": first_items | self._epoch << EPOCH_SHIFT,
            "probability": np.ones(len(ids)),
            "lengths": lengths,
            **self._storage.read_chunks(ids, lengths, windows_of(self._storage.fields, request, int(lengths.sum()))),
        }
        body = Sampled(self.size, 0, sweep_end, sequences=len(ids), rows=int(lengths.sum()))
        return Drawn(body, [arrays], count, move_on, queue_items)

    def _oldest_chunks(self, queue: Queue, budget: int) -> tuple[Array, Array]:
        """The oldest chunks with unread items that fit a budget of rows, and those items."""
        chunks = self._storage.chunks
        ids = np.unique(self._storage.items.take("chunk", queue.oldest(min(len(queue), budget))))
        ids = ids[: fitting(chunks, ids, budget)]
        return ids, queue.oldest(queue.count_before(chunks.at("item_stop", int(ids[-1]))))

    def delivered(self, drawn: Drawn, loans: Sequence[Hashable]) -> None:
        """Each rank's slice of a queue stays stored, under its name in `loans`, until `keep` or `give_back`."""
        drawn.move_on()
        self.tally.sampled += drawn.items
        self._flow.pay(self.inserted, drawn.items)
        self._changed = True
        if self._queue is None or drawn.queue_items is None:
            return
        self._queue.take(drawn.items)
        for rank, loan in enumerate(loans):
            self._queue.lend(loan, drawn.queue_items[rank :: len(loans)])
        # Items leave memory oldest first, so a sampler that sits on a loan holds all later ones there too.
        too_old = self._queue.next - drawn.items - int(rate_limiter.QUEUE_SPARE_BYTES / self._flow.item_bytes)
        if self._storage.items.first < too_old:
            self._queue.write_off_before(too_old)
            self._storage.evict_items_before(self._queue.first_needed)

    def keep(self, loan: Hashable) -> None:
        if self._queue is not None:
            self._queue.keep(loan)
            self._storage.evict_items_before(self._queue.first_needed)
            self._changed = True

    def give_back(self, loan: Hashable) -> None:
        if self._queue is not None:
            returned, lost = self._queue.give_back(loan)
            self.tally.sampled -= returned
            self.tally.dropped += lost
            self._changed = True

    def update(self, arrays: Mapping[str, Column]) -> int:
        """Returns how many ids were ignored: evicted, or drawn before a restart."""
        ids = vector(arrays, "ids", "iu").astype(np.int64)
        priority = priorities(arrays, len(ids)) if "priority" in arrays else None
        columns = {
            name.removeprefix("row/"): rewritable(self._storage.fields, name.removeprefix("row/"), column, len(ids))
            for name, column in arrays.items()
            if name not in ("ids", "priority")
        }
        ring, items = self._storage.items, ids - (self._epoch << EPOCH_SHIFT)
        live = (items >= ring.first) & (items < ring.stop)
        items = items[live]
        if len(items) and priority is not None:
            ring.put("priority", items, priority[live])
            self._order.reprioritize(items)
            self.tally.max_priority = max(self.tally.max_priority, float(priority[live].max()))
        for name, column in columns.items() if len(items) else ():
            self._storage.rows.put(column_key(name), ring.take("row", items), column[live])
            self._rewritten.add(name)
        self.tally.ignored_updates += len(ids) - len(items)
        self._changed = True
        return len(ids) - len(items)

    def status(self) -> TableStatus:
        return TableStatus(
            size=self.size,
            capacity=self.spec.capacity,
            min_size=self.spec.min_size,
            inserted=self.inserted,
            sampled=self.tally.sampled,
            credit=self.credit,
            bytes=self._storage.nbytes,
            ignored_updates=self.tally.ignored_updates,
            dropped=self.tally.dropped,
            inserts_per_second=self._inserts.measure(self.inserted),
            samples_per_second=self._samples.measure(self.tally.sampled),
            fields=self._storage.fields,
        )

    def maintain(self) -> None:
        if self._journal.wants_snapshot(self._storage.items.first) and (self._changed or self._journal.behind):
            self._save()

    def close(self) -> None:
        self._save()
        self._journal.close()

    def _save(self) -> None:
        rows, items = self._storage.rows, self._storage.items
        state = TableState(
            format=snapshot.FORMAT,
            first=Position(rows.first, items.first),
            stop=self._storage.position,
            fields=self._storage.fields,
            tally=copy.copy(self.tally),
            paid=self._flow.paid,
            receipts={client: list(numbers) for client, numbers in self._receipts.numbers.items()},
            sweep=copy.copy(self._order.current) if isinstance(self._order, Sweep) else None,
            queue=None if self._queue is None else self._queue.state(),
        )
        columns = {f"row/{name}": rows.live(column_key(name)) for name in self._rewritten}
        if len(items):
            columns["priority"] = items.live("priority")
        self._journal.save(Snapshot(state, columns))
        self._changed = False

    def _recover(self, saved: Snapshot) -> None:
        state, source = saved.state, self._journal.snapshot_path
        if state.stop.item and self.spec.fields not in ({}, state.fields):
            raise InputError(f"{source}: holds the fields {state.fields}, but the table declares {self.spec.fields}")
        start = None
        for path, entry, message in self._journal.read(state.first.item, state.stop.item):
            if start is None:
                start = entry.position
                self._start_at(start)
            if entry.position != self._storage.position:
                self._journal.cut_before(path, synced=self.inserted < state.stop.item)
                break
            intake = admit(message.arrays, self._storage.fields, 1.0, trusted=True)
            if self._queue is None and self.inserted + intake.items.sum() > state.first.item:
                self._check_stored_fits(intake)
            self._store(message.header, entry, intake)
            self._evict_before(min(state.first.item, self.inserted))
        if start is None:
            start = state.first
            self._start_at(start)
        whole = self.inserted >= state.stop.item
        if start.item > state.first.item or not (whole or self._journal.torn):
            raise InputError(f"{source}: lists items that no segment holds: a segment is missing or cut short")

        replayed, self.tally = self.tally, state.tally
        self.tally.env_steps = replayed.env_steps or state.tally.env_steps
        self.tally.max_priority = max(self.tally.max_priority, replayed.max_priority)
        self._flow.resume(state.paid, state.stop.item, self.inserted)
        for client, numbers in state.receipts.items() if whole else ():
            for number in numbers:
                self._receipts.add(client, number)
        self._restore_columns(saved)
        if state.sweep and isinstance(self._order, Sweep):
            self._order.resume(state.sweep)
        if self._queue is not None:
            self._queue.resume(state.queue)
        log.info("table %r: restored %d items of %d inserted", self.name, self.size, self.inserted)

    def _check_stored_fits(self, intake: Validator) -> None:
        """Eviction would take such a chunk, and every older one."""
        try:
            check_fits(intake, self.spec)
        except InputError as error:
            raise InputError(
                f"table {self.name!r} cannot keep what it has stored: {error}. "
                f"Raise that limit, or delete {self._journal.folder} to start empty"
            ) from None

    def _evict_before(self, item: int) -> None:
        first = self._storage.items.first
        self._storage.evict_items_before(item)
        self._order.forget(first, self._storage.items.first)

    def _restore_columns(self, saved: Snapshot) -> None:
        first = saved.state.first
        for name, values in saved.columns.items():
            ring, start = (self._storage.items, first.item) if name == "priority" else (self._storage.rows, first.row)
            ids = np.arange(max(start, ring.first), min(start + len(values), ring.stop))
            if not len(ids):
                continue
            if name == "priority":
                ring.put(name, ids, values[ids - start])
                self._order.reprioritize(ids)
            else:
                self._rewritten.add(name.removeprefix("row/"))
                ring.put(column_key(name.removeprefix("row/")), ids, values[ids - start])
