"""What TCP knows and ZeroMQ does not tell: whether bytes are moving, and whether a server is behind an address."""

import socket
import struct
import sys
import time
from contextlib import suppress

CHECK_SECONDS = 0.1
# More than pings and small requests add up to between two checks.
MOVING_BYTES = 1024
# Linux's `struct tcp_info`, as far as `tcpi_bytes_acked` and `tcpi_bytes_received`.
_TCP_INFO = struct.Struct("=120xQQ")


class Traffic:
    """Watches one connection. ZeroMQ shows nothing of a message until all of it has arrived."""

    def __init__(self, descriptor: int) -> None:
        self.silent = 0.0  # seconds for which it has been watched without a sign of the other side
        self._descriptor = descriptor
        self._sent = self._received = 0
        self._checked = time.monotonic()

    def moving(self) -> bool:
        """Whether a good part of a message has gone out or come in since the last check."""
        now = time.monotonic()
        if now - self._checked < CHECK_SECONDS or sys.platform != "linux":
            return False
        sent, received = self._sent, self._received
        # ZeroMQ may have closed the descriptor, and then its monitor is about to say so.
        with suppress(OSError), socket.fromfd(self._descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            sent, received = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        moving = max(sent - self._sent, received - self._received) > MOVING_BYTES
        if moving or received > self._received:
            self.silent = 0.0
        elif received:
            # A long gap may mean that this process was stopped, which is no fault of the connection.
            self.silent += min(now - self._checked, 1.0)
        self._sent, self._received, self._checked = sent, received, now
        return moving


def speaks_zeromq(address: str) -> bool:
    """Whether a ZeroMQ socket greets a caller at this address. A forwarder without its server only hangs up."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    with suppress(OSError, ValueError), socket.create_connection((host, int(port)), timeout=1.0) as connection:
        return connection.recv(1) == b"\xff"
    return False
