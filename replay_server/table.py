"""A table: storage, an order and flow control, kept in step with a journal."""

import copy
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from protocol import wire
from protocol.errors import InputError
from protocol.messages import Sample, Sampled, Sequences, TableStatus
from protocol.meters import Rate
from protocol.packing import Column
from protocol.tables import TableSpec
from replay_server import journal, snapshot
from replay_server.flow import Flow
from replay_server.intake import Intake, admit, check_fits, priorities, rewritable, vector, windows_of
from replay_server.journal import Entry, Journal
from replay_server.orders import Prioritized, Queue, Uniform
from replay_server.receipts import Receipts
from replay_server.sequences import SequencePasses, fitting, own_chunks
from replay_server.snapshot import Snapshot, TableState, Tally
from replay_server.storage import Position, Storage, column_key
from replay_server.sweep import Sweep

# An id is the server's epoch above the item's number. A power cut can hand a number out again.
EPOCH_SHIFT = 44
# Writers that were told of the same credit overshoot it together, and a queue must not lose that.
QUEUE_HEADROOM = 16
ORDERS = {"uniform": Uniform, "priority": Prioritized, "queue": Queue, "sweep": Sweep}

log = logging.getLogger("repertory.replay")


class Drawn(NamedTuple):
    body: Sampled
    slices: list[dict[str, Column]]  # a reply's arrays for each rank
    items: int
    move_on: Callable[[], None]


class Table:
    def __init__(self, name: str, spec: TableSpec, folder: Path, epoch: int, random: np.random.Generator) -> None:
        self.name, self.spec = name, spec
        self.tally = Tally()
        self._epoch, self._random = epoch, random
        self._flow = Flow(spec)
        self._receipts = Receipts()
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
        self._passes = SequencePasses(self._storage.chunks, self._random)

    @property
    def size(self) -> int:
        return len(self._storage.items)

    @property
    def inserted(self) -> int:
        return self._storage.items.stop

    @property
    def credit(self) -> int:
        return self._flow.credit(self.inserted, self.size)

    def add(self, message: wire.Message, steps: int | None) -> None:
        sender = message.header
        if self._receipts.has(sender.client, sender.id):
            return
        intake = admit(message.arrays, self._storage.fields, self.tally.max_priority)
        check_fits(intake, self.spec)
        steps = int(intake.items.sum()) if steps is None else steps
        entry = Entry(journal.FORMAT, self._storage.position, self.tally.env_steps + steps)
        self._journal.append(sender, entry, intake.arrays())
        self._store(sender, entry, intake)

    def _store(self, sender: wire.Header, entry: Entry, intake: Intake) -> None:
        storage, items, spec = self._storage, self._storage.items, self.spec
        first, stop = items.first, items.stop
        fill = (len(items) + intake.items.sum()) / spec.capacity
        if spec.max_bytes:
            fill = max(fill, (storage.nbytes + intake.nbytes.sum()) / spec.max_bytes)
        storage.append(intake, fill)
        if spec.order == "queue":
            storage.shrink(spec.capacity * QUEUE_HEADROOM, spec.max_bytes)
            self.tally.dropped += items.first - first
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
        return Drawn(body, slices, len(items), self._order.delivered)

    def _draw_sequences(self, request: Sample, part: Sequences) -> Drawn:
        chunks, budget = self._storage.chunks, request.count
        if self.spec.order == "queue":
            oldest = np.arange(chunks.first, min(chunks.stop, chunks.first + budget))
            ids, sweep_end, move_on = oldest[: fitting(chunks, oldest, budget)], False, self._order.delivered
        else:
            ids, sweep_end, move_on = self._passes.draw(part, budget)
        lengths = chunks.take("row_stop", ids) - chunks.take("row_start", ids)
        first_items = np.maximum(chunks.take("item_start", ids), self._storage.items.first)
        arrays: dict[str, Column] = {
            "ids": first_items | self._epoch << EPOCH_SHIFT,
            "probability": np.ones(len(ids)),
            "lengths": lengths,
            **self._storage.read_chunks(ids, lengths, windows_of(self._storage.fields, request, int(lengths.sum()))),
        }
        body = Sampled(self.size, 0, sweep_end, sequences=len(ids), rows=int(lengths.sum()))
        return Drawn(body, [arrays], int((chunks.take("item_stop", ids) - first_items).sum()), move_on)

    def delivered(self, drawn: Drawn) -> None:
        drawn.move_on()
        self.tally.sampled += drawn.items
        self._flow.pay(self.inserted, drawn.items)
        if self.spec.order == "queue":
            self._storage.evict_items_before(self._storage.items.first + drawn.items)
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
        if self._changed and self._journal.wants_snapshot(self._storage.items.first):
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
        for path, entry, message in self._journal.read():
            if start is None:
                start = entry.position
                self._start_at(start)
            if entry.position != self._storage.position:
                raise InputError(f"{path}: is damaged, or the segment before it is missing")
            self._store(message.header, entry, admit(message.arrays, self._storage.fields, 1.0, trusted=True))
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
        log.info("table %r: restored %d items of %d inserted", self.name, self.size, self.inserted)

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
