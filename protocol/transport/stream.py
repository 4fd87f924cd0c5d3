"""A stream of batches from replay, asked for ahead. ZeroMQ's own thread receives and decrypts them meanwhile."""

from collections import deque

from msgspec.structs import replace

from protocol.messages import Sample, Sampled
from protocol.tables import Batch
from protocol.transport.channel import Channel, Ticket
from protocol.transport.client import read_batch
from protocol.transport.packing import Array
from protocol.transport.wire import unpacked_size

# Batches share a message up to this size, unpacked. A larger bundle no longer fits the processor's cache.
BUNDLE_BYTES = 2**22


class Stream:
    """Repeats one SAMPLE request, and gives out its batches in order. A shared request's draw counts up.

    A message costs more than a small batch, so where the table allows it, up to `largest_bundle` batches share one.
    """

    def __init__(self, channel: Channel, request: Sample, largest_bundle: int = 1) -> None:
        self.channel = channel
        self.tickets: deque[Ticket] = deque()
        self.env_steps = 0  # the run's environment steps when the newest batch was sampled
        self._request = request
        self._largest_bundle = largest_bundle
        self._bundle = 1  # how many batches the next request asks for
        self._bundles: deque[int] = deque()  # the same for each of `tickets`
        self._in_hand: deque[Batch[Array]] = deque()

    def ask_ahead(self, batches: int) -> None:
        """Send requests until this many batches are asked for or in hand."""
        while len(self._in_hand) + sum(self._bundles) + self._bundle <= batches:
            if self._request.share:
                self._request.share.draw += 1
            self.tickets.append(self.channel.send(replace(self._request, count=self._bundle * self._request.count)))
            self._bundles.append(self._bundle)

    @property
    def arrived(self) -> bool:
        """Whether `take` would return at once."""
        return bool(self._in_hand) or self.tickets[0].answered()

    def take(self) -> Batch[Array]:
        """Wait for the next batch, which must have been asked for."""
        if not self._in_hand:
            self._receive()
        return self._in_hand.popleft()

    def _receive(self) -> None:
        self.channel.wait_for(self.tickets[0], self._request.parked_seconds)
        self.channel.check()
        reply, bundle = self.tickets[0].result(), self._bundles[0]
        self._in_hand.extend(_divide(read_batch(reply), bundle))
        self.tickets.popleft()
        self._bundles.popleft()
        body = reply.body(Sampled)
        self.env_steps = body.env_steps
        if body.divisible and self._largest_bundle > 1:
            self._bundle = max(1, min(BUNDLE_BYTES * bundle // unpacked_size(reply.arrays), self._largest_bundle))
        else:
            self._bundle = 1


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
