"""The requests behind `Replay.stream`. Small batches travel several to a message, which costs more than its items."""

from collections import deque

from msgspec.structs import replace

from protocol.messages import Sample, Sampled
from protocol.tables import Batch
from protocol.transport.channel import Channel, Ticket
from protocol.transport.client import read_batch
from protocol.transport.packing import Array
from protocol.transport.wire import unpacked_size
from repertory._api.replay_requests import parked_seconds

# Batches share a message up to this size, unpacked. A larger bundle no longer fits the processor's cache.
BUNDLE_BYTES = 2**22


class Stream:
    """Keeps up to `prefetch` batches asked for or in hand, and gives them out in order."""

    def __init__(self, channel: Channel, request: Sample, prefetch: int) -> None:
        self.channel = channel
        self.tickets: deque[Ticket] = deque()
        self._request = request
        self._prefetch = prefetch
        self._bundle = 1  # how many batches the next request asks for
        self._bundles: deque[int] = deque()  # the same for each of `tickets`
        self._in_hand: deque[Batch[Array]] = deque()

    def take(self, always_poll: bool) -> Batch[Array]:
        """The next batch. Shards need `always_poll`, as a batch's parts are asked for in a poll."""
        while len(self._in_hand) + sum(self._bundles) + self._bundle <= self._prefetch:
            self.tickets.append(self.channel.send(replace(self._request, count=self._bundle * self._request.count)))
            self._bundles.append(self._bundle)
        if always_poll or (self.tickets and self.tickets[0].keep):  # a loan is void if its connection has broken since
            self.channel.poll()
        if not self._in_hand:
            self._receive()
        return self._in_hand.popleft()

    def _receive(self) -> None:
        self.channel.wait_for(self.tickets[0], parked_seconds(self._request))
        self.channel.check()
        reply, bundle = self.tickets[0].result(), self._bundles[0]
        self._in_hand.extend(_divide(read_batch(reply), bundle))
        self.tickets.popleft()
        self._bundles.popleft()
        fitting = BUNDLE_BYTES * bundle // unpacked_size(reply.arrays) if reply.body(Sampled).divisible else 1
        # At most half of the batches, so that the server draws one bundle while the client reads another.
        self._bundle = max(1, min(fitting, self._prefetch // 2))


def _divide(whole: Batch[Array], parts: int) -> list[Batch[Array]]:
    """Cut a batch of independent draws into equal batches, which are views of it."""
    if parts == 1:
        return [whole]
    count = len(whole.ids) // parts
    return [
        Batch(
            {name: column[own] for name, column in whole.data.items()},
            {name: column[own] for name, column in whole.mask.items()},
            whole.probability[own],
            whole.ids[own],
            whole.table_size,
        )
        for own in (slice(start, start + count) for start in range(0, len(whole.ids), count))
    ]
