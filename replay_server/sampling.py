"""SAMPLE requests that wait for their table to open."""

import math
import time
from collections import Counter
from dataclasses import dataclass

from protocol.errors import InputError
from protocol.listener import Call
from protocol.messages import Failure, Sample, Sampled
from protocol.packing import Column
from protocol.wire import MAX_OUTSTANDING
from replay_server.table import Table

MAX_SHARED_DRAWS = 256


@dataclass(slots=True)
class _Parked:
    call: Call
    request: Sample
    deadline: float


class Sampling:
    """One table's samplers, served in the order in which they asked."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._parked: list[_Parked] = []
        self._per_peer: Counter[object] = Counter()
        # The first rank to ask makes the draw for all, and the others' slices wait here.
        self._shared: dict[tuple[str, int, int], dict[int, tuple[Sampled, dict[str, Column]]]] = {}

    def park(self, call: Call, request: Sample) -> None:
        parked = _Parked(call, request, time.monotonic() + (math.inf if request.timeout is None else request.timeout))
        if (part := request.share or request.sequences) and part.rank >= part.world:
            raise InputError(f"rank {part.rank} is not in a world of {part.world}")
        if request.sequences and (request.share or request.passive):
            raise InputError("a read of sequences has its own rank, and can be neither shared nor passive")
        if self._per_peer[call.peer.identity] >= MAX_OUTSTANDING:
            raise InputError(f"a client may have at most {MAX_OUTSTANDING} requests waiting")
        self._table.check(request)
        self._parked.append(parked)
        self._per_peer[call.peer.identity] += 1

    def serve(self, env_steps: int) -> None:
        """Answer those that can be served, or whose time is up."""
        if self._parked:
            self._parked = [parked for parked in self._parked if not self._answer(parked, env_steps)]
            self._per_peer = Counter(parked.call.peer.identity for parked in self._parked)

    def _answer(self, parked: _Parked, env_steps: int) -> bool:
        table, request, share = self._table, parked.request, parked.request.share
        key = (share.group, share.draw, share.world) if share else None
        if share and key in self._shared and share.rank in self._shared[key]:
            parked.call.reply(*self._shared[key].pop(share.rank))
            return True
        if obstacle := table.obstacle(request):
            expired = time.monotonic() >= parked.deadline
            if expired:
                parked.call.refuse(Failure("timeout", obstacle))
            return expired
        try:
            drawn = table.draw(request)
        except InputError as error:  # the fields were not yet known when it was parked
            parked.call.refuse(Failure("invalid", str(error)))
            return True
        drawn.body.env_steps = env_steps
        slices = {rank: (drawn.body, arrays) for rank, arrays in enumerate(drawn.slices)}
        # A sampler that has gone uses up neither the queue nor the ratio.
        if parked.call.reply(*slices.pop(share.rank if share else 0)):
            if not request.passive:
                table.delivered(drawn)
            if key:
                self._shared[key] = slices
                if len(self._shared) > MAX_SHARED_DRAWS:
                    del self._shared[next(iter(self._shared))]
        return True
