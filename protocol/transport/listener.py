"""The server's end of a connection: a ROUTER socket that admits only known keys, and the dispatch of requests."""

import os
import resource
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.utils import z85

from protocol.errors import InputError, unknown
from protocol.messages import Failure, Request
from protocol.transport import wire
from protocol.transport.access import Keys
from protocol.transport.frames import MAX_COPIED_BYTES, frames_from
from protocol.transport.peers import Peer, Peers
from protocol.transport.wire import Frames, Header, Message

WANTED_FILES = 65_536  # the limit on open files that a server asks for


@dataclass(slots=True)
class Call:
    """A request that awaits its reply."""

    peer: Peer
    message: Message
    stamp: Callable[[], tuple[int, int]]  # the server's epoch and weights version

    def reply(
        self, body: object, arrays: wire.Arrays | None = None, instruction: str = "OK", lent: bool = False
    ) -> bool:
        """Send the reply. Returns False if the client has gone, or its send queue is full."""
        header = Header(wire.VERSION, self.message.header.id, instruction, "", *self.stamp(), lent=lent)
        return self.peer.send(wire.encode(header, body, arrays or {}))

    def refuse(self, failure: Failure) -> None:
        self.reply(failure, instruction="ERROR")


Handlers = Mapping[type[Request], Callable[[Call, Any], None]]


class Dispatcher:
    """Decodes and checks each request, and passes it to its instruction's handler. A bad one gets an ERROR reply."""

    def __init__(
        self,
        handlers: Handlers,
        stamp: Callable[[], tuple[int, int]] = lambda: (0, 0),
    ) -> None:
        self._handlers = {kind.instruction: (kind, handler) for kind, handler in handlers.items()}
        self._stamp = stamp

    def __call__(self, peer: Peer, frames: Frames) -> None:
        call = Call(peer, Message(Header(wire.VERSION), {}), self._stamp)
        try:
            header = call.message.header = wire.decode_header(frames)
            wire.check_size(sum(map(len, frames)))
            call.message = wire.decode(frames, header)
            wire.check_size(wire.unpacked_size(call.message.arrays), "the unpacked message")
            if header.instruction not in self._handlers:
                raise unknown("instruction", header.instruction, self._handlers)
            kind, handler = self._handlers[header.instruction]
            if kind.needs_control and not peer.control:
                call.refuse(Failure("forbidden", f"{kind.instruction} needs the key in control.json"))
            else:
                handler(call, call.message.body(kind))
        except InputError as error:
            call.refuse(Failure("invalid", str(error)))
        except OSError as error:
            call.refuse(Failure("storage", f"the server cannot write: {error}"))


class Listener:
    """A CURVE server socket. Its owner calls `wait`, and then reads `requests`.

    Connections to `bulk_address` are encrypted by a thread of their own, so their large messages hold up no others.
    """

    def __init__(self, address: str, keys: Keys, bulk_address: str = "") -> None:
        _raise_file_limit()
        self._users = {
            z85.decode(keys.connection.public): b"connection",
            z85.decode(keys.control.public): b"control",
        }
        self._context = zmq.Context(io_threads=2 if bulk_address else 1)
        self._context.linger = 0
        # Without an authenticator at this address, CURVE accepts any client's key.
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._socket = socket = self._context.socket(zmq.ROUTER)
        socket.curve_server = True
        socket.curve_secretkey = keys.server.secret.encode()
        socket.router_mandatory = True
        socket.sndhwm = socket.rcvhwm = 4 * wire.MAX_OUTSTANDING
        socket.backlog = 1024
        socket.copy_threshold = MAX_COPIED_BYTES  # freeing an uncopied frame wakes a thread, which costs more
        # A client whose host has vanished counts as gone after a minute.
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = 30
        socket.tcp_keepalive_intvl = 10
        socket.tcp_keepalive_cnt = 3
        socket.linger = 200
        # ZeroMQ silently drops a larger frame. Up to this size, the sender gets an error that names the limit.
        socket.maxmsgsize = 2 * wire.MAX_MESSAGE_BYTES
        self._peers = Peers(socket)
        # The garbage collector might end an unclosed listener's context before its sockets, which blocks for ever.
        sockets = (socket, self._peers.monitor, self._authenticator)
        self._finalizer = weakref.finalize(self, _close, self._context, sockets, os.getpid())
        self._finalizer.atexit = False
        self.address = self._bind(address, thread=0)
        if bulk_address:
            self._bind(bulk_address, thread=1)
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)
        self._poller.register(self._authenticator, zmq.POLLIN)
        self._poller.register(self._peers.monitor, zmq.POLLIN)

    def _bind(self, address: str, thread: int) -> str:
        """Listen at `address`, with this I/O thread of ZeroMQ's. Returns the address, with any wildcard filled in."""
        self._socket.affinity = 1 << thread
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise InputError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from None
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether a request has arrived. It also handles connects and disconnects."""
        ready = dict(self._poller.poll(0 if self._peers.leaving else round(seconds * 1000)))
        if self._authenticator in ready:
            version, request, *_, key = self._authenticator.recv_multipart()
            user = self._users.get(key)
            answer = [b"200", b"OK", user] if user else [b"400", b"unknown key", b""]
            self._authenticator.send_multipart([version, request, *answer, b""])
        if self._peers.monitor in ready:
            self._peers.read_events()
        if self._peers.leaving:
            self._peers.release(all_read=not self._socket.poll(0))
        return self._socket in ready

    def requests(self, limit: int = 64) -> Iterator[tuple[Peer, Frames]]:
        """The requests that have arrived, but at most `limit`, to leave the caller time for its other work."""
        for _ in range(limit):
            try:
                identity = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            first = self._socket.recv(copy=False)
            frames = frames_from(self._socket, first)
            yield self._peers.sender(identity, first), frames

    def close(self) -> None:
        self._finalizer()


def _close(context: "zmq.Context[Any]", sockets: "tuple[zmq.Socket[bytes], ...]", owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves its parent's sockets alone
        sockets[0].disable_monitor()  # an event that finds no monitor would block ZeroMQ's thread
        context.destroy()


def _raise_file_limit() -> None:
    """Each client takes a file descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_FILES if hard == resource.RLIM_INFINITY else min(WANTED_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
