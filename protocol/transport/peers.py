"""A server's view of its clients: who is connected, who has left, and who is not reading its replies."""

import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import zmq
from zmq.utils.monitor import parse_monitor_message

from protocol.transport.frames import send_frames
from protocol.transport.wire import Frames

# A client with this many reply bytes still queued gets no further large reply until it reads some.
MAX_UNSENT_BYTES = 64 * 2**20
# Tracking a reply wakes a thread of pyzmq's. Replies leave in order, so one is tracked for this many bytes of them.
TRACKED_BYTES = 4 * 2**20
# How long a closed connection's last requests may take to be read, on a server that is never idle.
LAST_REQUESTS_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class Peer:
    """One connection of one client."""

    identity: Hashable
    control: bool  # it holds control.json's key
    send: Callable[[Frames], bool]  # returns False if the client has gone, or its send queue is full
    host: str = ""
    connected: bool = True
    on_leave: dict[Callable[["Peer"], None], None] = field(default_factory=dict)  # an ordered set of callbacks
    unsent: deque[tuple[zmq.MessageTracker, int]] = field(default_factory=deque)  # with the bytes that each stands for
    untracked_bytes: int = 0  # of the replies since the last one in `unsent`

    def backlogged(self) -> bool:
        """Whether too many of its replies are still in the server's memory."""
        while self.unsent and self.unsent[0][0].done:
            self.unsent.popleft()
        return bool(self.unsent) and sum(size for _, size in self.unsent) >= MAX_UNSENT_BYTES

    def leave(self) -> None:
        """Mark the connection as closed, and run each `on_leave` callback once."""
        self.connected = False
        callbacks, self.on_leave = self.on_leave, {}
        for callback in callbacks:
            callback(self)


class Peers:
    """Tracks which connections of a ROUTER socket are open.

    Messages name a connection by its identity, and the socket's monitor only by its file descriptor, so both are
    indexed.
    """

    def __init__(self, socket: "zmq.Socket[bytes]") -> None:
        self._socket = socket
        socket.monitor("inproc://connections", zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self.monitor: zmq.Socket[bytes] = socket.context.socket(zmq.PAIR)
        self.monitor.rcvhwm = 0  # a full monitor would block ZeroMQ's thread
        self.monitor.connect("inproc://connections")
        # pyzmq opens files for its first uncopied frame, and later the clients may hold every descriptor.
        zmq.Frame(bytes(zmq.COPY_THRESHOLD), track=True, copy=False)
        self._by_identity: dict[Hashable, Peer] = {}
        self._by_descriptor: dict[int, list[Peer]] = {}
        self.leaving: deque[tuple[Peer, float]] = deque()  # disconnected peers, each with its deadline to leave

    def sender(self, identity: bytes, frame: zmq.Frame) -> Peer:
        """The peer from which this frame came."""
        known = self._by_identity.get(identity)
        descriptor = int(frame.get(zmq.SRCFD))
        if known and known.connected and known in self._by_descriptor.get(descriptor, ()):
            return known
        self.read_events()  # an earlier connection may have had this descriptor
        # ZeroMQ's own identities begin with a zero byte, and are not used again. One that a client chose may be.
        if known and not known.connected and (identity[0] == 0 or descriptor not in self._by_descriptor):
            return known
        control = frame.get("User-Id") == "control"
        host = str(frame.get("Peer-Address"))
        peer: Peer = Peer(identity, control, lambda frames: self._send(peer, identity, frames), host)
        self._by_identity[identity] = peer
        if descriptor in self._by_descriptor:
            self._by_descriptor[descriptor].append(peer)
        else:
            self._disconnect(peer)
        return peer

    def read_events(self) -> None:
        """Take the monitor's events. A disconnect ends a descriptor's peers, and so does its reuse."""
        while self.monitor.poll(0):
            event = parse_monitor_message(self.monitor.recv_multipart())
            for peer in self._by_descriptor.pop(int(event["value"]), ()):
                self._disconnect(peer)
            if event["event"] == zmq.EVENT_ACCEPTED:
                self._by_descriptor[int(event["value"])] = []

    def _disconnect(self, peer: Peer) -> None:
        if peer.connected:
            peer.connected = False
            self.leaving.append((peer, time.monotonic() + LAST_REQUESTS_SECONDS))

    def release(self, all_read: bool) -> None:
        """Let the disconnected peers leave, once the requests that they sent before closing have been read."""
        while self.leaving and (all_read or time.monotonic() > self.leaving[0][1]):
            peer, _ = self.leaving.popleft()
            if self._by_identity.get(peer.identity) is peer:
                del self._by_identity[peer.identity]
            peer.leave()

    def _send(self, peer: Peer, identity: bytes, frames: Frames) -> bool:
        """Send without blocking. Some replies are tracked until ZeroMQ has sent them, for `Peer.backlogged`."""
        if not peer.connected:
            return False
        size = peer.untracked_bytes + sum(map(len, frames))
        last = zmq.Frame(frames[-1], track=True, copy=False) if size >= TRACKED_BYTES else frames[-1]
        try:
            send_frames(self._socket, [identity, *frames[:-1], last])
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH:
                self._disconnect(peer)
            elif error.errno != zmq.EAGAIN:
                raise
            return False
        peer.untracked_bytes = size
        if isinstance(last, zmq.Frame) and last.tracker:
            peer.unsent.append((last.tracker, size))
            peer.untracked_bytes = 0
        return True
