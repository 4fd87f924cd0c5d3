"""Numbered requests over a link: several in flight, each sent again until it is answered."""

import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from protocol import wire
from protocol.errors import InputError, StorageError
from protocol.link import Link
from protocol.messages import Failure, Request
from protocol.packing import Column
from protocol.wire import Frames, Header, Message

_ERRORS = {"invalid": InputError, "timeout": TimeoutError, "forbidden": PermissionError, "storage": StorageError}


@dataclass(slots=True)
class Ticket:
    frames: Frames
    on_reply: Callable[[Message], None] | None
    reply: Message | None = None

    def answered(self) -> bool:
        return self.reply is not None

    def result(self) -> Message:
        """The reply, which must have arrived. A refusal is raised."""
        assert self.reply is not None
        if self.reply.header.instruction == "ERROR":
            failure = self.reply.body(Failure)
            raise _ERRORS[failure.kind](failure.message)
        return self.reply


class Channel:
    """For one thread. `patience` is how long the server may be silent while a caller waits."""

    def __init__(self, link: Link, patience: float = math.inf) -> None:
        self.link = link
        self.epoch = 0  # of the server that answered last
        self._patience = patience
        self._client = secrets.token_hex(12)
        self._number = 0
        self._outstanding: dict[int, Ticket] = {}
        self._refused: deque[Ticket] = deque()

    def send(
        self,
        request: Request,
        arrays: Mapping[str, Column] | None = None,
        on_reply: Callable[[Message], None] | None = None,
    ) -> Ticket:
        """Send without waiting. With `on_reply`, nobody reads the ticket, so `check` raises a refusal."""
        if len(self._outstanding) >= wire.MAX_OUTSTANDING:
            self.wait(lambda: len(self._outstanding) < wire.MAX_OUTSTANDING)
        self._number += 1
        frames = wire.encode(
            Header(wire.VERSION, self._number, request.instruction, self._client), request, arrays or {}
        )
        wire.check_size(sum(map(len, frames)))
        wire.decode_header(frames)  # the server's refusal of an unreadable header could name no request
        ticket = self._outstanding[self._number] = Ticket(frames, on_reply)
        self.link.send(frames)
        return ticket

    def call(self, request: Request, arrays: Mapping[str, Column] | None = None, parked: float = 0.0) -> Message:
        """Send, and wait for the reply, which the server may hold back for `parked` seconds."""
        ticket = self.send(request, arrays)
        number = self._number
        try:
            self.wait(ticket.answered, self._patience + parked)
        finally:
            self._outstanding.pop(number, None)
        return ticket.result()

    def poll(self, wait: float = 0.0) -> bool:
        """Take the replies that have come, waiting `wait` seconds for the first. True if there was one."""
        answered = False
        while True:
            try:
                frames = self.link.receive(0.0 if answered else wait)
            except ConnectionResetError:
                for ticket in list(self._outstanding.values()):
                    self.link.send(ticket.frames)
                return answered
            if frames is None:
                return answered
            answered = True
            self._deliver(wire.decode(frames))

    def _deliver(self, reply: Message) -> None:
        self.epoch = reply.header.epoch
        ticket = self._outstanding.pop(reply.header.id, None)
        if ticket is None:  # late: its caller has given up
            return
        ticket.reply = reply
        if ticket.on_reply is None:
            return
        if reply.header.instruction == "ERROR":
            self._refused.append(ticket)
        else:
            ticket.on_reply(reply)

    def wait(self, done: Callable[[], bool], patience: float | None = None) -> None:
        patience = self._patience if patience is None else patience
        heard = time.monotonic()
        while not done():
            if self.poll(0.1):
                heard = time.monotonic()
            elif time.monotonic() - heard > patience:
                raise TimeoutError(f"no answer from {self.link.address} in {patience:g} s. Is the server running?")

    def check(self) -> None:
        """Raise the oldest refusal of a request that was sent with `on_reply`."""
        if self._refused:
            self._refused.popleft().result()

    def close(self) -> None:
        self.link.close()
