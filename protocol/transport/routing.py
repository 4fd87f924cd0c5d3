"""One link over several connections: to each shard, and to the port or the relay that carries weights."""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence

import zmq
from msgspec.structs import replace

from protocol.messages import BoundLag, GetWeights, PutWeights
from protocol.transport import wire
from protocol.transport.access import Access
from protocol.transport.link import DirectLink, Link, SocketLink
from protocol.transport.peers import Peer
from protocol.transport.sharding import Sharding
from protocol.transport.traffic import CHECK_SECONDS
from protocol.transport.wire import Frames

# Smaller weights hold up other messages for no longer than a batch does, so they go up with those.
LARGE_WEIGHTS_BYTES = 2**20


def relay_address(access: Access, host: str) -> str:
    """Where a host's relay listens: an abstract Unix socket, which needs neither a port nor a file."""
    name = hashlib.sha256(f"{access.server_key} {access.replay} {host}".encode()).hexdigest()[:32]
    return f"ipc://@repertory-{name}"


def open_link(access: Access, relay: str = "", weights: bool = True) -> Link:
    """Connect to all of replay. `relay` names this host, to fetch weights from its relay.

    A client that never sends or fetches weights saves a connection with `weights=False`.
    """
    shards = [SocketLink(address, access) for address in access.shards or [access.replay]]
    carrier = None
    if relay:
        carrier = SocketLink(relay_address(access, relay), replace(access, server_key=access.public_key), bulk=True)
    elif weights and access.weights:
        carrier = SocketLink(access.weights, access, bulk=True)
    return Router(shards, access.undivided, carrier) if carrier or access.shards else shards[0]


def direct_link(access: Access, shards: Sequence[Callable[[Peer, Frames], None]]) -> Link:
    """A link to the handlers of shards in this process."""
    links = [DirectLink(handle) for handle in shards]
    return Router(links, access.undivided) if access.shards else links[0]


class Router:
    """Sends each request over the connections that it concerns, and gives back one reply.

    When one connection breaks it replaces them all. Every shard then drops this client's requests and takes back its
    loans, as one server would, and the channel can send everything again.
    """

    def __init__(self, shards: Sequence[Link], undivided: Collection[str], weights: Link | None = None) -> None:
        self.address = ", ".join(link.address for link in shards)
        self._links = [*shards, weights] if weights else list(shards)
        self._weights = weights
        self._sharding = Sharding(shards, undivided) if len(shards) > 1 else None
        self._last_put = 0  # the id of the newest unanswered PUT_WEIGHTS on the weights' connection
        self._after_put: dict[int, list[Frames]] = {}  # BOUND_LAG must not overtake the weights that it speaks of
        self._ready: deque[int] = deque()  # links that may have something to read
        self._checked = 0.0
        self._watch()

    def _watch(self) -> None:
        self._poller = zmq.Poller()
        self._owners: dict[object, int] = {}
        for index, link in enumerate(self._links):
            if isinstance(link, SocketLink):
                for socket in link.sockets:
                    self._poller.register(socket, zmq.POLLIN)
                    self._owners[socket] = index

    @property
    def needs_polling(self) -> bool:
        """Whether a reply may set off further messages, which wait until the client next receives."""
        return self._sharding is not None or bool(self._after_put)

    def send(self, frames: Frames) -> None:
        header = wire.decode_header(frames)
        instruction = header.instruction
        if self._weights and instruction == GetWeights.instruction:
            self._weights.send(frames)
        elif self._weights and instruction == PutWeights.instruction and len(frames[-1]) >= LARGE_WEIGHTS_BYTES:
            self._last_put = header.id
            self._weights.send(frames)
        elif self._last_put and instruction == BoundLag.instruction:
            self._after_put.setdefault(self._last_put, []).append(frames)
        elif self._sharding:
            self._sharding.send(header, frames)
        else:
            self._links[0].send(frames)

    def receive(self, wait: float) -> Frames | None:
        deadline = time.monotonic() + wait
        while True:
            if not self._ready:
                self._ready.extend(self._wait(max(0.0, deadline - time.monotonic())))
            heard = False
            while self._ready:
                index = self._ready.popleft()
                frames = self._read(index)
                if frames is None:
                    continue
                heard = True
                reply = self._on_reply(index, frames) if frames else frames
                if reply is not None:
                    return reply
            if not heard and (not self._owners or time.monotonic() >= deadline):
                return None

    def _wait(self, seconds: float) -> Collection[int]:
        """Wait for a message, and return the links to read. All are read now and then, to notice a silent one."""
        if not self._owners:
            return range(len(self._links))
        ready = self._poller.poll(round(seconds * 1000))
        if time.monotonic() > self._checked + CHECK_SECONDS:
            self._checked = time.monotonic()
            return range(len(self._links))
        return [self._owners[socket] for socket, _ in ready]

    def _read(self, index: int) -> Frames | None:
        try:
            return self._links[index].receive(0.0)
        except ConnectionResetError:
            for link in self._links:
                if link is not self._links[index] and isinstance(link, SocketLink):
                    link.reconnect()
            self._watch()
            self._last_put = 0
            self._after_put = {}
            if self._sharding:
                self._sharding.reset()
            raise

    def _on_reply(self, index: int, frames: Frames) -> Frames | None:
        """The reply for the channel, if this message completes one."""
        if self._links[index] is not self._weights:
            return self._sharding.on_reply(index, frames) if self._sharding else frames
        number = wire.decode_header(frames).id
        for held in self._after_put.pop(number, ()):
            self._links[0].send(held)
        if number == self._last_put:
            self._last_put = 0
        return frames

    def close(self) -> None:
        for link in self._links:
            link.close()
