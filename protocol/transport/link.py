"""The client's end of a connection: it moves frames, and reports when the connection has broken."""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import NoReturn, Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from protocol.errors import InputError
from protocol.transport.access import Access
from protocol.transport.frames import frames_from, send_frames
from protocol.transport.peers import Peer
from protocol.transport.traffic import Traffic, speaks_zeromq
from protocol.transport.wire import Frames

PING_MILLISECONDS = 5_000
# A connection that carries nothing for this long, not even the answer to a ping, is taken as cut.
SILENT_SECONDS = 25.0
RECONNECT_PAUSE = 0.05
MAX_SOCKETS = 2**14  # each link takes three, and ZeroMQ's default is 1,023


class Link(Protocol):
    """What a `Channel` sends over: a socket, or direct calls in a serial run."""

    address: str

    def send(self, frames: Frames) -> None: ...

    def receive(self, wait: float) -> Frames | None:
        """The next reply, or None if none comes in `wait` seconds.

        An empty list says that there is no reply yet, but the server is alive: a large message is being transferred.
        Raises ConnectionResetError if requests in flight may be lost.
        """

    def close(self) -> None: ...


class DirectLink:
    """A link to a server in the same process, whose handler runs inside `send`."""

    address = "this process"

    def __init__(self, serve: Callable[[Peer, Frames], None]) -> None:
        self._serve = serve
        self._replies: deque[Frames] = deque()
        self._peer = Peer(self, True, self._deliver)

    def send(self, frames: Frames) -> None:
        self._serve(self._peer, frames)

    def _deliver(self, frames: Frames) -> bool:
        self._replies.append(frames)
        return self._peer.connected

    def receive(self, wait: float) -> Frames | None:
        return self._replies.popleft() if self._replies else None

    def close(self) -> None:
        self._peer.leave()


class SocketLink:
    """A DEALER socket, replaced whenever its connection breaks, so that no old request stays queued.

    A `bulk` link is encrypted by a thread of its own, so that its large messages hold up no other link's.
    """

    def __init__(self, address: str, access: Access, bulk: bool = False) -> None:
        self.address = address
        self._bulk = bulk
        self._access = access
        self._failed_handshakes = 0
        self._refusals = 0  # failed handshakes in a row at which a ZeroMQ server was listening
        self._silent_seconds = SILENT_SECONDS
        self._broken = False  # a message was cut off or refused, so the socket must be replaced
        self._connect()

    def _connect(self) -> None:
        socket: zmq.Socket[bytes] = _context(os.getpid()).socket(zmq.DEALER)
        self._socket = socket
        socket.linger = 0
        socket.affinity = 0b10 if self._bulk else 0b01  # which of the context's I/O threads
        # ZeroMQ's own timeout would cut off a frame that takes long, as the ping has to queue behind it.
        socket.heartbeat_ivl, socket.heartbeat_timeout = PING_MILLISECONDS, 0
        # A wrong key shows nowhere but in these events.
        self._monitor = socket.get_monitor_socket(
            zmq.EVENT_CONNECTED
            | zmq.EVENT_DISCONNECTED
            | zmq.EVENT_HANDSHAKE_SUCCEEDED
            | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        )
        self._monitor.linger = 0
        # A finalizer, because the garbage collector would close an unclosed link's sockets in any order.
        self._finalizer = weakref.finalize(self, _close, socket, self._monitor, os.getpid())
        self._finalizer.atexit = False
        self._handshake_done = False
        self._traffic: Traffic | None = None
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        try:
            socket.curve_serverkey = self._access.server_key.encode()
            socket.curve_publickey = self._access.public_key.encode()
            socket.curve_secretkey = self._access.secret_key.encode()
            socket.connect(self.address)
        except zmq.ZMQError as error:
            self.close()
            raise InputError(f"cannot connect to {self.address!r} with these keys: {error}") from None

    @property
    def sockets(self) -> "tuple[zmq.Socket[bytes], zmq.Socket[bytes]]":
        """What to poll, to wait for several links at once. They change with each reconnection."""
        return self._socket, self._monitor

    def send(self, frames: Frames) -> None:
        if self._broken:  # the next `receive` reconnects, and the channel then sends every request again
            return
        try:
            send_frames(self._socket, frames)
        except zmq.Again:  # the handshake has failed, or abandoned requests fill the queue. Neither would pass
            self._broken = True
        except KeyboardInterrupt:
            self._broken = True  # half a message may be in the socket
            raise

    def receive(self, wait: float) -> Frames | None:
        if self._broken:
            self._reset()
        ready = dict(self._poller.poll(round(wait * 1000)))
        if self._socket in ready:
            try:
                return frames_from(self._socket, self._socket.recv(copy=False))
            except KeyboardInterrupt:
                self._broken = True
                raise
        if self._monitor in ready:
            event = parse_monitor_message(self._monitor.recv_multipart())
            self._on_event(event["event"], int(event["value"]))
            return self.receive(0.0)
        if self._traffic and self._traffic.moving():
            return []
        if self._traffic and self._traffic.silent > self._silent_seconds:
            self._silent_seconds *= 2  # a TCP forwarder may be busy with a large buffer, which we cannot see
            self._reset()
        return None

    def _on_event(self, event: int, descriptor: int) -> None:
        """Handle an event of the socket's monitor. Any that is not named here is a disconnection."""
        if event == zmq.EVENT_CONNECTED:
            self._traffic = Traffic(descriptor)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._handshake_done = True
            self._failed_handshakes = self._refusals = 0
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise PermissionError(f"the server at {self.address} does not accept this client's key")
        else:
            if not self._handshake_done:
                self._on_failed_handshake()
            self._reset()

    def _on_failed_handshake(self) -> None:
        """Tell a wrong server key, which is an error, from a server that is away, which is waited for.

        A server that cannot decrypt our greeting hangs up. So does a TCP forwarder whose server is away, but that sends
        no ZeroMQ greeting first.
        """
        self._failed_handshakes += 1
        if self._failed_handshakes > 5:
            self._refusals = self._refusals + 1 if speaks_zeromq(self.address) else 0
        if self._refusals >= 10:
            raise PermissionError(
                f"the server at {self.address} hangs up on these keys: the connection file is not that server's"
            )
        if self._failed_handshakes > 5 and not self._refusals:
            time.sleep(RECONNECT_PAUSE)

    def _reset(self) -> NoReturn:
        """Replace the socket, and tell the channel to send its requests again."""
        self.reconnect()
        raise ConnectionResetError(self.address)

    def reconnect(self) -> None:
        self.close()
        self._connect()
        self._broken = False

    def close(self) -> None:
        self._finalizer()


@cache
def _context(pid: int) -> "zmq.Context[zmq.Socket[bytes]]":
    """The ZeroMQ context of the process `pid`. A context does not survive a fork."""
    context = zmq.Context(io_threads=2)
    context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
    return context


def _close(socket: "zmq.Socket[bytes]", monitor: "zmq.Socket[bytes]", owner: int) -> None:
    # An event that finds no monitor blocks ZeroMQ's thread for good, and with it every client of this process.
    if os.getpid() == owner:
        socket.disable_monitor()
    # In a forked child, pyzmq leaves the parent's sockets untouched.
    monitor.close()
    socket.close()
