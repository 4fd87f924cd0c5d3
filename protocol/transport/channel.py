"""Numbered requests over a link: several in flight, each sent again until it is answered."""

import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from protocol.errors import InputError, StorageError
from protocol.messages import Failure, Request, Sample, Settle, Status
from protocol.transport import wire
from protocol.transport.link import Link
from protocol.transport.packing import Column
from protocol.transport.spinning import Spinner
from protocol.transport.wire import Frames, Header, Message

PROBE_SECONDS = 5.0  # the longest silence before a health check, while a reply may take for ever
_ERRORS = {"invalid": InputError, "timeout": TimeoutError, "forbidden": PermissionError, "storage": StorageError}


@dataclass(slots=True)
class Ticket:
    """A request that has been sent, like a future: `reply` is set once the channel has received it."""

    number: int
    frames: Frames  # kept, to be sent again after a reconnection
    on_reply: Callable[[Message], None] | None
    lends: bool  # it is a SAMPLE, whose queue items will be on loan until its reply is read
    reply: Message | None = None
    keep: Callable[["Ticket"], None] | None = None  # set while its reply holds queue items on loan

    def answered(self) -> bool:
        return self.reply is not None

    def result(self) -> Message:
        """The reply, which must have arrived. A refusal is raised. Reading it takes its items from their queue."""
        assert self.reply is not None
        if self.reply.header.instruction == "ERROR":
            failure = self.reply.body(Failure)
            raise _ERRORS[failure.kind](failure.message)
        if self.keep:
            self.keep(self)
        return self.reply


class Channel:
    """The client's side of the protocol, for one thread: it matches replies to requests, and settles queue loans.

    `patience` is how many seconds the server may be silent while a caller waits. `spin` trades processor time for
    quicker answers.
    """

    def __init__(self, link: Link, patience: float = math.inf, spin: bool = False) -> None:
        self.link = link
        self.epoch = 0  # of the server that answered last
        self._patience = patience
        self._spinner = Spinner() if spin else None
        self._client = secrets.token_hex(12)  # the server deduplicates retries by this id and the request's number
        self._number = 0
        self._outstanding: dict[int, Ticket] = {}  # sent, and not yet answered
        self._refused: deque[Ticket] = deque()  # errors that `check` has yet to raise
        self._lent: dict[int, Ticket] = {}  # answered with queue items, and not yet read
        self._settling: Ticket | None = None  # the latest SETTLE request
        self._probe: Ticket | None = None  # the latest health check

    def send(
        self,
        request: Request,
        arrays: wire.Arrays | None = None,
        on_reply: Callable[[Message], None] | None = None,
    ) -> Ticket:
        """Send without waiting for the reply. With `on_reply`, that is called with it, and `check` raises a refusal."""
        if len(self._outstanding) >= wire.MAX_OUTSTANDING:
            self.wait(lambda: len(self._outstanding) < wire.MAX_OUTSTANDING)
        self._number += 1
        frames = wire.encode(
            Header(wire.VERSION, self._number, request.instruction, self._client), request, arrays or {}
        )
        wire.check_size(sum(map(len, frames)))
        wire.decode_header(frames)  # fail here: the server cannot say which request had an unreadable header
        ticket = self._outstanding[self._number] = Ticket(self._number, frames, on_reply, isinstance(request, Sample))
        self.link.send(frames)
        return ticket

    def call(self, request: Request, arrays: Mapping[str, Column] | None = None, parked: float = 0.0) -> Message:
        """Send, and wait for the reply, which the server may hold back for `parked` seconds."""
        ticket = self.send(request, arrays)
        try:
            self.wait_for(ticket, parked)
        except BaseException:
            if ticket.lends:
                self.cancel([ticket])
            self._outstanding.pop(ticket.number, None)
            raise
        reply = ticket.result()
        if reply.header.lent:
            # Otherwise a caller that exits at once would leave its items to be given out again.
            with suppress(TimeoutError):
                self.wait(self.settled)
        return reply

    def cancel(self, tickets: Iterable[Ticket]) -> None:
        """Abandon these SAMPLE requests: the server drops those that wait, and a queue gets its items back."""
        numbers = []
        for ticket in tickets:
            if self._outstanding.pop(ticket.number, None) or self._lent.pop(ticket.number, None):
                numbers.append(ticket.number)
        if numbers:
            self._settling = self.send(Settle(cancel=numbers))

    def cancel_unread(self) -> None:
        """Abandon every SAMPLE request whose reply has not been read."""
        self.cancel([ticket for ticket in (self._lent | self._outstanding).values() if ticket.lends])

    def _keep(self, ticket: Ticket) -> None:
        """Tell the server that this reply was read, so that its items leave the queue."""
        ticket.keep = None
        del self._lent[ticket.number]
        self._settling = self.send(Settle(keep=[ticket.number]))

    @property
    def idle(self) -> bool:
        """Whether no request awaits its reply, so that a poll could find nothing."""
        return not (self._outstanding or self._lent or self._refused)

    def settled(self) -> bool:
        """Whether the server knows of every batch that was read or cancelled."""
        return self._settling is None or self._settling.answered()

    def poll(self, wait: float = 0.0) -> bool:
        """Take the replies that have come, waiting `wait` seconds for the first. True if the server was heard."""
        answered = False
        while True:
            try:
                frames = self.link.receive(0.0 if answered else wait)
            except ConnectionResetError:
                self._send_again()
                return answered
            if not frames:
                return answered or frames is not None
            answered = True
            self._deliver(wire.decode(frames))
            if not self._outstanding and not self._lent:  # nothing more can come, and no loan can turn void
                return True

    def _send_again(self) -> None:
        """After a reconnection, send every request that is unanswered or whose queue items are unread."""
        # The server takes back what it lent over the broken connection, so those batches are asked for anew.
        for ticket in self._lent.values():
            ticket.reply = ticket.keep = None
        self._outstanding = dict(sorted((self._lent | self._outstanding).items()))
        self._lent = {}
        for ticket in list(self._outstanding.values()):
            self.link.send(ticket.frames)

    def _deliver(self, reply: Message) -> None:
        self.epoch = reply.header.epoch
        ticket = self._outstanding.pop(reply.header.id, None)
        if ticket is None:  # late: its caller has given up
            return
        ticket.reply = reply
        if reply.header.lent:
            ticket.keep = self._keep
            self._lent[ticket.number] = ticket
        if ticket.on_reply is None:
            return
        if reply.header.instruction == "ERROR":
            self._refused.append(ticket)
        else:
            ticket.on_reply(reply)

    def wait_for(self, ticket: Ticket, parked: float = 0.0) -> None:
        """Wait for a reply that the server may hold back for `parked` seconds. An endless wait uses health checks."""
        if parked == math.inf:
            self.wait(ticket.answered, probe=True)
        else:
            self.wait(ticket.answered, self._patience + parked)

    def wait(self, done: Callable[[], bool], patience: float | None = None, probe: bool = False) -> None:
        """Poll until `done()`. Raises TimeoutError once the server has been silent for `patience` seconds.

        With `probe`, a silent server is first sent a STATUS as a health check, and has `patience` to answer that.
        """
        patience = self._patience if patience is None else patience
        heard = time.monotonic()
        if self._spinner:
            self._spinner.spin(self.poll, done)
        while not done():
            if self.poll(0.1):
                heard = time.monotonic()
            elif probe and (self._probe is None or self._probe.answered()):
                if time.monotonic() - heard > min(patience / 4, PROBE_SECONDS):
                    self._probe = self.send(Status(brief=True))
                    heard = time.monotonic()
            elif time.monotonic() - heard > patience:
                raise TimeoutError(f"no answer from {self.link.address} in {patience:g} s. Is the server running?")

    def check(self) -> None:
        """Raise the oldest refusal of a request that was sent with `on_reply`."""
        if self._refused:
            self._refused.popleft().result()

    def close(self) -> None:
        self.link.close()
