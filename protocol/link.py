"""The calling end of a connection: it moves frames, and says when it has broken."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from protocol.access import Access
from protocol.errors import InputError
from protocol.frames import frames_from, send_frames
from protocol.listener import Peer
from protocol.wire import Frames


class Link(Protocol):
    address: str

    def send(self, frames: Frames) -> None: ...

    def receive(self, wait: float) -> Frames | None:
        """The next reply, or None. Raises ConnectionResetError if requests in flight may be lost."""

    def close(self) -> None: ...


class DirectLink:
    """To a server in the same process."""

    address = "this process"

    def __init__(self, serve: Callable[[Peer, Frames], None]) -> None:
        self._serve = serve
        self._replies: deque[Frames] = deque()
        self._open = True

    def send(self, frames: Frames) -> None:
        self._serve(Peer(self, True, self._deliver), frames)

    def _deliver(self, frames: Frames) -> bool:
        self._replies.append(frames)
        return self._open

    def receive(self, wait: float) -> Frames | None:
        return self._replies.popleft() if self._replies else None

    def close(self) -> None:
        self._open = False


class SocketLink:
    """A DEALER socket, replaced whenever its connection breaks, so that no old request stays queued."""

    def __init__(self, address: str, access: Access) -> None:
        self.address = address
        self._access = access
        self._failed_handshakes = 0
        self._connect()

    def _connect(self) -> None:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket = socket
        socket.linger = 0
        socket.heartbeat_ivl, socket.heartbeat_timeout = 5_000, 20_000
        # A wrong key shows nowhere but in these events.
        self._monitor = socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        )
        # Also for a link that is dropped unclosed, whose sockets the collector would close in any order.
        self._finalizer = weakref.finalize(self, _close, socket, self._monitor)
        self._finalizer.atexit = False
        self._greeted = False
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

    def send(self, frames: Frames) -> None:
        send_frames(self._socket, frames)

    def receive(self, wait: float) -> Frames | None:
        ready = dict(self._poller.poll(round(wait * 1000)))
        if self._socket in ready:
            return frames_from(self._socket, self._socket.recv(copy=False))
        if self._monitor in ready:
            self._on_event(parse_monitor_message(self._monitor.recv_multipart())["event"])
        return None

    def _on_event(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._greeted, self._failed_handshakes = True, 0
            return
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise PermissionError(f"the server at {self.address} does not accept this client's key")
        # A server that cannot decrypt our greeting hangs up. So does one that is killed, but only once.
        self._failed_handshakes += not self._greeted
        if self._failed_handshakes >= 20:
            raise PermissionError(
                f"the server at {self.address} hangs up on these keys: the connection file is not that server's"
            )
        self.close()
        self._connect()
        raise ConnectionResetError(self.address)

    def close(self) -> None:
        self._finalizer()


def _close(socket: "zmq.Socket[bytes]", monitor: "zmq.Socket[bytes]") -> None:
    # An event that finds no monitor blocks ZeroMQ's thread for good, and with it every client of this process.
    socket.disable_monitor()
    monitor.close(linger=0)
    socket.close()
