"""Scheduling of SAMPLE requests. A request is parked until the rate limiter allows it, or its timeout passes.

This module also holds the slices of a draw that several learner ranks share, and each sampler's loans from a queue.
"""

import heapq
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from protocol.errors import InputError
from protocol.messages import Failure, Part, Sample, Sampled
from protocol.transport.listener import Call
from protocol.transport.packing import Column, Packed
from protocol.transport.peers import Peer
from protocol.transport.wire import MAX_OUTSTANDING
from replay_server.draw_order import DrawOrder
from replay_server.table import Table

MAX_SHARED_DRAWS = 256
MAX_SHARED_BYTES = 2**30

DrawKey = tuple[str, int, int, Part | None]  # a shared draw's group, number and world, and a shard's part of it


@dataclass(slots=True, eq=False)
class _Parked:
    """A SAMPLE request that has not been answered."""

    call: Call
    request: Sample
    deadline: float
    arrival: int  # its place in the order of arrival

    @property
    def need(self) -> Hashable:
        """What the request asks of the table. Requests with equal needs can all be served, or none can."""
        return self.request.sequences or self.request.part or (self.request.total, self.request.passive)

    @property
    def draw_key(self) -> DrawKey | None:
        share = self.request.share
        return (share.group, share.draw, share.world, self.request.part) if share else None


@dataclass(slots=True)
class _Slice:
    """One rank's part of a draw, ready to be sent."""

    body: Sampled
    arrays: dict[str, Column]
    loan: Hashable  # the key under which a queue keeps these items stored. None for other tables

    @property
    def nbytes(self) -> int:
        return sum((column.data if isinstance(column, Packed) else column).nbytes for column in self.arrays.values())


@dataclass(slots=True)
class _SharedDraw:
    """The first rank to ask makes the draw for all, and the other ranks' slices wait here."""

    maker: Peer
    slices: dict[int, _Slice]
    nbytes: int


@dataclass(slots=True)
class _Sampler:
    """The open requests and loans of one connection."""

    parked: dict[int, _Parked] = field(default_factory=dict)  # by arrival
    loans: list[tuple[int, Hashable]] = field(default_factory=list)  # each with the id of its request


class Sampling:
    """One table's samplers, served in the order in which they asked.

    Parked requests stand in one line for each need, so that thousands of them cost one check of the table.
    """

    def __init__(self, table: Table, env_steps: Callable[[], int]) -> None:
        self._table = table
        self._env_steps = env_steps
        self._arrivals = itertools.count()
        self._samplers: dict[Peer, _Sampler] = {}
        self._lines: dict[Hashable, dict[int, _Parked]] = {}
        self._deadlines: list[tuple[float, int, _Parked]] = []  # a heap, which may hold answered requests
        self._shared: dict[DrawKey, _SharedDraw] = {}
        self._draw_order: DrawOrder[_Parked] = DrawOrder()
        self.backlogged: dict[Peer, None] = {}  # an ordered set of samplers that must read their replies first

    @property
    def has_parked(self) -> bool:
        return bool(self._lines)

    def request(self, call: Call, request: Sample) -> None:
        """Check a new request, then answer it or park it."""
        if (part := request.share or request.sequences) and part.rank >= part.world:
            raise InputError(f"rank {part.rank} is not in a world of {part.world}")
        if request.sequences and (request.share or request.passive):
            raise InputError("a read of sequences has its own rank, and can be neither shared nor passive")
        self._table.check(request)
        peer = call.peer
        if not peer.connected:
            return
        if peer not in self._samplers:
            self._samplers[peer] = _Sampler()
            peer.on_leave[self._leave] = None
        sampler = self._samplers[peer]
        if len(sampler.parked) >= MAX_OUTSTANDING:
            raise InputError(f"a client may have at most {MAX_OUTSTANDING} requests waiting")
        deadline = time.monotonic() + request.parked_seconds
        parked = _Parked(call, request, deadline, next(self._arrivals))
        sampler.parked[parked.arrival] = parked
        if request.share and request.timeout is None:
            self._attempt_all(self._draw_order.admit(request.share, parked))
        else:
            self._attempt(parked)

    def _attempt_all(self, requests: Iterable[_Parked]) -> None:
        for parked in requests:
            if parked.call.peer in self._samplers:  # or it has left while the request was held
                self._attempt(parked)

    def serve(self) -> None:
        """Answer the parked requests that the table can now serve, oldest first."""
        while self._lines:
            heads = [next(iter(line.values())) for line in self._lines.values()]
            ready = [parked for parked in heads if not self._table.wait_reason(parked.request)]
            if not ready:
                return
            self._attempt(min(ready, key=lambda parked: parked.arrival))

    def maintain(self) -> None:
        """Answer the requests whose time is up, and those of samplers that are reading again."""
        for peer in [peer for peer in self.backlogged if not peer.backlogged()]:
            del self.backlogged[peer]
            for parked in list(self._samplers[peer].parked.values()):
                self._attempt(parked)
        self._attempt_all(self._draw_order.overdue())
        self.serve()  # items may have been given back
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            parked = heapq.heappop(self._deadlines)[2]
            if self._in_line(parked):
                self._attempt(parked)

    def settle(self, peer: Peer, keep: Iterable[int], cancel: Iterable[int]) -> None:
        """The sampler has taken the replies to the requests in `keep`, and abandons those in `cancel`."""
        if not (sampler := self._samplers.get(peer)):
            return
        kept, cancelled = set(keep), set(cancel)
        for parked in [parked for parked in sampler.parked.values() if parked.call.message.header.id in cancelled]:
            self._refuse(parked, Failure("timeout", "the request was cancelled"))
        loans, sampler.loans = sampler.loans, []
        for number, loan in loans:
            if number in kept:
                self._table.keep(loan)
            elif number in cancelled:
                self._table.give_back(loan)
            else:
                sampler.loans.append((number, loan))
        if cancelled:
            self.serve()

    def _leave(self, peer: Peer) -> None:
        """A sampler has disconnected: drop its requests, and return its loans to the queue."""
        for parked in list(self._samplers[peer].parked.values()):
            self._remove(parked)
        self.backlogged.pop(peer, None)
        for _, loan in self._samplers.pop(peer).loans:
            self._table.give_back(loan)
        if self._table.spec.order == "queue":
            for key in [key for key, shared in self._shared.items() if shared.maker is peer]:
                self._drop_shared(key)
            self.serve()

    def _attempt(self, parked: _Parked) -> None:
        """Answer the request, or put it where it has to wait."""
        peer = parked.call.peer
        share = parked.request.share
        key = parked.draw_key
        if parked.arrival not in self._samplers[peer].parked:  # answered along with another rank's
            return
        if not peer.connected:
            self._remove(parked)
        elif peer in self.backlogged or peer.backlogged():
            self.backlogged[peer] = None
            for own in self._samplers[peer].parked.values():  # all of them, so that they keep their order
                self._leave_line(own)
        elif share and key and key in self._shared and share.rank in self._shared[key].slices:
            self._reply(parked, self._shared[key].slices.pop(share.rank))
            if not self._shared[key].slices:
                del self._shared[key]
        elif wait_reason := self._table.wait_reason(parked.request):
            if time.monotonic() >= parked.deadline:
                self._refuse(parked, Failure("timeout", wait_reason))
            else:
                self._join_line(parked)
        elif (line := self._lines.get(parked.need)) and next(iter(line)) != parked.arrival:
            self.serve()  # an insert on another shard has let older requests through, and they go first
            self._attempt(parked)
        else:
            self._draw(parked)

    def _draw(self, parked: _Parked) -> None:
        """Draw a batch and send this request its slice. Other ranks' slices are kept for them."""
        table = self._table
        request = parked.request
        try:
            drawn = table.draw(request)
        except InputError as error:  # the fields were not yet known when it was parked
            self._refuse(parked, Failure("invalid", str(error)))
            return
        drawn.body.env_steps = self._env_steps()
        is_queue = table.spec.order == "queue"
        slices = {
            rank: _Slice(drawn.body, part, object() if is_queue else None) for rank, part in enumerate(drawn.slices)
        }
        loans = [piece.loan for piece in slices.values()]
        own = slices.pop(request.share.rank if request.share else 0)
        # A sampler that has gone uses up neither the queue nor the ratio.
        if not self._send(parked, own):
            return
        if not request.passive:
            table.delivered(drawn, loans)
        self._hand_over(parked, own)
        if (key := parked.draw_key) and slices:
            self._share(key, _SharedDraw(parked.call.peer, slices, sum(piece.nbytes for piece in slices.values())))

    def _share(self, key: DrawKey, draw: _SharedDraw) -> None:
        """Keep a draw's other slices, answer the ranks that already wait for them, and drop the oldest draws."""
        self._drop_shared(key)
        self._shared[key] = draw
        for other in [each for line in self._lines.values() for each in line.values() if each.draw_key == key]:
            if other.request.share and other.request.share.rank in draw.slices:
                self._attempt(other)
        while len(self._shared) > MAX_SHARED_DRAWS or sum(d.nbytes for d in self._shared.values()) > MAX_SHARED_BYTES:
            self._drop_shared(next(iter(self._shared)))

    def _drop_shared(self, key: DrawKey) -> None:
        if draw := self._shared.pop(key, None):
            for piece in draw.slices.values():
                self._table.give_back(piece.loan)

    def _reply(self, parked: _Parked, piece: _Slice) -> None:
        """Send a slice that another rank's request drew."""
        if self._send(parked, piece):
            self._hand_over(parked, piece)
        else:
            self._table.give_back(piece.loan)

    def _send(self, parked: _Parked, piece: _Slice) -> bool:
        self._remove(parked)
        return parked.call.reply(piece.body, piece.arrays, lent=piece.loan is not None)

    def _hand_over(self, parked: _Parked, piece: _Slice) -> None:
        """Record a sent slice of a queue as on loan."""
        if piece.loan is not None:
            self._samplers[parked.call.peer].loans.append((parked.call.message.header.id, piece.loan))

    def _refuse(self, parked: _Parked, failure: Failure) -> None:
        self._remove(parked)
        parked.call.refuse(failure)

    def _in_line(self, parked: _Parked) -> bool:
        return parked.arrival in self._lines.get(parked.need, ())

    def _join_line(self, parked: _Parked) -> None:
        self._lines.setdefault(parked.need, {})[parked.arrival] = parked
        if parked.deadline == math.inf:
            return
        heapq.heappush(self._deadlines, (parked.deadline, next(self._arrivals), parked))
        # Answered requests stay in the heap until their deadline, so clear them out once they outnumber the others.
        if len(self._deadlines) > 2 * sum(map(len, self._lines.values())) + MAX_OUTSTANDING:
            self._deadlines = sorted(entry for entry in self._deadlines if self._in_line(entry[2]))

    def _leave_line(self, parked: _Parked) -> None:
        if self._lines and self._in_line(parked):
            del self._lines[parked.need][parked.arrival]
            if not self._lines[parked.need]:
                del self._lines[parked.need]

    def _remove(self, parked: _Parked) -> None:
        self._leave_line(parked)
        del self._samplers[parked.call.peer].parked[parked.arrival]
