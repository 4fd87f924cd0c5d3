"""The key-value store through which learners on several hosts exchange their Gloo and NCCL addresses.

It stands in for torch's TCPStore, which asks DNS for the name of the address that it connects to.
"""

import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import zmq
from torch.distributed import Store  # type: ignore[attr-defined]
from zmq.auth.thread import ThreadAuthenticator

from protocol.transport.access import KeyPair, Meeting

POLL_SECONDS = 0.02
MAX_MESSAGE_BYTES = 2**16


class MeetingStore(Store):
    """A client of the store of `meeting`, over CURVE. With `serve`, this process also holds the store.

    Like torch's own stores, it raises RuntimeError after `timeout`.
    """

    def __init__(self, meeting: Meeting, serve: bool, timeout: timedelta) -> None:
        super().__init__()
        self._seconds = timeout.total_seconds()
        if serve:
            threading.Thread(target=_serve, args=_listen(meeting), daemon=True).start()
        self._lock = threading.Lock()  # NCCL calls from threads of its own
        self._client = _socket(zmq.Context.instance(), zmq.REQ, meeting.keys)
        self._client.curve_serverkey = meeting.keys.public.encode()
        self._client.rcvtimeo = int(1000 * self._seconds)
        self._client.connect(f"tcp://{meeting.address}")

    def _call(self, operation: bytes, key: str, value: bytes = b"") -> bytes | None:
        """Return the key's value after the operation, or None if it has none."""
        try:
            with self._lock:
                self._client.send_multipart([operation, key.encode(), value])
                found, stored = self._client.recv_multipart()
        except zmq.ZMQError as error:
            raise RuntimeError(f"the first learner does not answer: {error}") from None
        return stored if found else None

    def set(self, key: str, value: str | bytes) -> None:
        self._call(b"set", key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + self._seconds
        while (value := self._call(b"get", key)) is None:
            if time.monotonic() > deadline:
                raise RuntimeError(f"no learner has set {key} in {self._seconds:g} s")
            time.sleep(POLL_SECONDS)
        return value

    def add(self, key: str, value: int) -> int:
        return int(self._call(b"add", key, b"%d" % value) or 0)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._call(b"get", key) is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def clone(self) -> "MeetingStore":
        return self


class _OnlyKey:
    """Tells ZeroMQ's authenticator which client to admit. Without one, CURVE accepts any client's key."""

    def __init__(self, public: str) -> None:
        self._public = public.encode()

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public


def _listen(meeting: Meeting) -> tuple[Any, ThreadAuthenticator]:
    context = zmq.Context()  # its own, as a context has one authenticator
    authenticator = ThreadAuthenticator(context)
    authenticator.start()
    authenticator.configure_curve_callback(credentials_provider=_OnlyKey(meeting.keys.public))
    server = _socket(context, zmq.REP, meeting.keys)
    server.curve_server = True
    server.bind(f"tcp://{meeting.address}")
    return server, authenticator


def _socket(context: Any, kind: int, keys: KeyPair) -> Any:
    socket = context.socket(kind)
    socket.curve_publickey = keys.public.encode()
    socket.curve_secretkey = keys.secret.encode()
    socket.linger = 0
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    return socket


def _serve(server: Any, authenticator: ThreadAuthenticator) -> None:
    """Answer for ever. It holds `authenticator`, which would stop if it were collected."""
    values: dict[bytes, bytes] = {}
    while True:
        try:
            operation, key, value = server.recv_multipart()
            if operation == b"set":
                values[key] = value
            elif operation == b"add":
                values[key] = b"%d" % (int(values.get(key, 0)) + int(value))
        except ValueError:  # not a learner's request
            key = b""
        server.send_multipart([b"found", values[key]] if key in values else [b"", b""])
