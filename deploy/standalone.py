"""Opens a replay server whose journal and keys are in a folder, for a run and for `repertory serve`."""

import logging
import re
import socket
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from deploy.signals import stop_requests
from protocol.errors import InputError
from protocol.formats.run_folder import RunFolder
from protocol.tables import TableSpec
from protocol.transport.access import Keys, free_address
from replay_server.server import ReplayServer


def open_server(specs: Mapping[str, TableSpec], folder: Path, address: str, seed: int | None = None) -> ReplayServer:
    """Open a server that journals to `folder`/replay, and logs to standard output."""
    log = logging.getLogger("repertory.replay")
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO)
    return ReplayServer(specs, folder / "replay", address, Keys.of(folder), seed)


def open_run_server(specs: Mapping[str, TableSpec], folder: RunFolder, address: str, seed: int) -> ReplayServer:
    """Open a training run's server. It refuses values that are not finite, and logs the tables that it restored."""
    server = open_server(specs, folder.path, address, seed)
    server.finite_only = True
    for name, table in server.tables().items():
        if table.inserted:
            folder.log(f"Restored replay's table {name}: {table.size:,} items, of {table.inserted:,} inserted")
    return server


def serve(specs: Mapping[str, TableSpec], folder: Path, bind: str | None) -> None:
    """`repertory serve`: run a replay server on its own, until SIGINT, SIGTERM or SIGHUP."""
    if RunFolder(folder).live:
        raise InputError(f"{folder} is in use by a live run")
    address = free_address(folder) if bind is None else _bind_address(bind)
    folder.mkdir(parents=True, exist_ok=True)
    with stop_requests() as requests, closing(open_server(specs, folder, address)) as server:
        # Clients cannot connect to "every interface", so they are given this machine's name.
        Keys.of(folder).grant(folder, server.address.replace("0.0.0.0", socket.gethostname()))
        print(
            f"Serving {', '.join(specs)} at {server.address}. Connect with {folder / 'connection.json'}",
            flush=True,
        )
        while not requests:
            server.step(0.05)


def _bind_address(bind: str) -> str:
    """Turn `--bind` into a ZeroMQ address. ZeroMQ cannot bind to a host name, so that is resolved here."""
    parts = re.fullmatch(r"(?:tcp://)?([\w.*-]+):(\d{1,5})", bind)
    if not parts or int(parts[2]) > 65_535:
        raise InputError(f"--bind takes HOST:PORT or tcp://HOST:PORT, not {bind!r}")
    host, port = parts.groups()
    if host == "*":
        return f"tcp://*:{port}"
    try:
        return f"tcp://{socket.gethostbyname(host)}:{port}"
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(f"--bind {bind}: {error}") from None
