"""The control socket of `repertory fit`, which has no supervisor. It lets `repertory stop` end it."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from deploy.signals import stop_requests
from protocol.errors import InputError
from protocol.formats.files import write_json
from protocol.formats.run_folder import RunFolder, RunStatus
from protocol.messages import Scale, Status, Stop
from protocol.transport.access import FORMAT, LOOPBACK, Access, Keys
from protocol.transport.listener import Call, Dispatcher, Listener

POLL_SECONDS = 0.1


@contextmanager
def fit_control(folder: RunFolder, status: RunStatus) -> Iterator[Callable[[], str]]:
    """Yield a function to call between updates. It keeps status.json fresh, and returns what has asked for a stop.

    That is "STOP", a signal's name, or "" if nothing has.
    """
    keys = Keys.of(folder.path)
    began = time.monotonic()
    due = 0.0
    with stop_requests() as requests, closing(Listener(f"tcp://{LOOPBACK}:*", keys)) as listener:

        def stop(call: Call, request: Stop) -> None:
            requests.append("STOP")
            call.reply({})

        def scale(call: Call, request: Scale) -> None:
            raise InputError("a fit has no actors")

        def report(call: Call, request: Status) -> None:
            call.reply(status)

        dispatch = Dispatcher({Stop: stop, Scale: scale, Status: report})

        def requested() -> str:
            nonlocal due
            status.seconds = time.monotonic() - began
            if time.monotonic() > due:
                due = time.monotonic() + POLL_SECONDS
                if listener.wait(0.0):
                    for peer, frames in listener.requests():
                        dispatch(peer, frames)
                folder.write_status(status)
            return requests[0] if requests else ""

        access = Access(FORMAT, "", keys.server.public, keys.control.public, keys.control.secret, listener.address)
        write_json(folder.path / "control.json", access, mode=0o600)
        status.pid = os.getpid()
        folder.write_status(status)
        yield requested
