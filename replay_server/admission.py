"""Admission to a queue with bounded policy lag: an actor plays an unroll only once there is room reserved for it.

A queue is read in order, one batch for each update, so an item's position says which update will use it. Weights that
were trained up to position `used` may therefore fill the positions below `used + (max_lag + 1) * batch`.

Nobody waits for a slow actor. Others overtake it, and once its unrolls can only come late, its room is theirs too. The
learner still trains on those unrolls. With a `max_lag` of 0 there is room for one batch alone, so nobody can overtake.

None of this is stored. After a restart the learner sets the bound again, and skips any batch that came too late.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from protocol.errors import InputError
from protocol.messages import MAX_ACTORS, Bounded, BoundLag, Reserve, Reserved, Resize
from protocol.transport.listener import Call
from protocol.transport.peers import Peer
from replay_server.table import EPOCH_SHIFT, Table


@dataclass
class _Reservation:
    peer: Peer
    count: int  # items that have yet to arrive
    limit: int  # they come late if they take positions from this one on


@dataclass
class _Gate:
    """One queue's bound and reservations. It admits nothing until the learner has set the bound."""

    next_batch_end: int = 0  # the position that the learner's next update needs
    limit: int = 0  # the position that the newest weights may fill
    reservations: dict[int, _Reservation] = field(default_factory=dict)  # by actor
    waiting: dict[int, tuple[Call, Reserve]] = field(default_factory=dict)  # by actor, oldest first

    @property
    def synchronous(self) -> bool:
        return self.limit == self.next_batch_end


class Admission:
    """Answers RESERVE requests in the order of their arrival, each as soon as its table's bound allows."""

    def __init__(self, table: Callable[[str], Table], epoch: int) -> None:
        self._table = table
        self._epoch = epoch
        self._gates: dict[str, _Gate] = defaultdict(_Gate)
        self._sizes = Resize(copies=0, growth=0)

    def _gate(self, name: str) -> _Gate:
        if self._table(name).spec.order != "queue":
            raise InputError(f"table {name!r} is not a queue, so its lag cannot be bounded")
        return self._gates[name]

    def bound(self, call: Call, request: BoundLag) -> None:
        gate = self._gate(request.table)
        table = self._table(request.table)
        if request.last_id is not None and request.last_id >> EPOCH_SHIFT == self._epoch:
            used = request.last_id - (self._epoch << EPOCH_SHIFT) + 1
        else:
            used = table.inserted - table.size
        gate.next_batch_end = used + request.batch
        gate.limit = gate.next_batch_end + request.max_lag * request.batch
        if not gate.synchronous:
            gate.reservations = {
                actor: held for actor, held in gate.reservations.items() if held.limit >= gate.next_batch_end
            }
        call.reply(Bounded(self._sizes.growth))
        self._admit(request.table)

    def resize(self, call: Call, request: Resize) -> None:
        self._sizes = request
        call.reply({})
        for name, gate in self._gates.items():
            if not gate.synchronous:
                for actor in request.silent:
                    gate.reservations.pop(actor, None)
                self._admit(name)

    def reserve(self, call: Call, request: Reserve) -> None:
        gate = self._gate(request.table)
        if request.actor >= MAX_ACTORS:
            raise InputError(f"actor {request.actor:,} is past the limit of {MAX_ACTORS:,} actors")
        # Keying by slot lets a restarted actor free the room of a predecessor whose connection only fell silent.
        gate.reservations.pop(request.actor, None)
        gate.waiting.pop(request.actor, None)
        if not request.count:
            call.reply(Reserved(0))
        elif call.peer.connected:
            gate.waiting[request.actor] = (call, request)
            call.peer.on_leave[self._leave] = None
        self._admit(request.table)

    def inserted(self, peer: Peer, table: str, count: int) -> None:
        """Count newly stored items against their sender's reservation."""
        if gate := self._gates.get(table):
            for actor, reservation in list(gate.reservations.items()):
                if reservation.peer is peer:
                    reservation.count -= count
                    if reservation.count <= 0:
                        del gate.reservations[actor]
            self._admit(table)

    def _leave(self, peer: Peer) -> None:
        """An actor has disconnected, so others get its room."""
        for name, gate in self._gates.items():
            gate.reservations = {actor: held for actor, held in gate.reservations.items() if held.peer is not peer}
            gate.waiting = {actor: asked for actor, asked in gate.waiting.items() if asked[0].peer is not peer}
            self._admit(name)

    def _admit(self, name: str) -> None:
        gate = self._gates[name]
        admitted = self._table(name).inserted + sum(held.count for held in gate.reservations.values())
        while gate.waiting:
            call, request = next(iter(gate.waiting.values()))
            room = gate.limit - admitted
            learner_would_starve = not gate.reservations and admitted < gate.next_batch_end
            if room < request.count and not learner_would_starve:
                return
            del gate.waiting[request.actor]
            # A partial grant wastes steps. Actors ask for counts that fit, so only a restart or a resize calls for one.
            count = min(room, request.count) if gate.synchronous else request.count
            admitted += count
            gate.reservations[request.actor] = _Reservation(call.peer, count, gate.limit)
            call.reply(Reserved(count, self._sizes.copies))
