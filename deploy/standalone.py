"""`repertory serve`: a replay server on its own, in this process or as one child process for each shard."""

import multiprocessing
import os
import re
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from deploy.shards import divide, open_server, shard_addresses
from deploy.signals import stop_requests
from protocol.errors import InputError, RunError
from protocol.formats.run_folder import RunFolder
from protocol.shards import MAX_SHARDS
from protocol.tables import TableSpec
from protocol.transport.access import LOOPBACK, Keys
from replay_server.shards.counts import SharedCounts

STEP_SECONDS = 0.05
MAX_PORT = 65_535
# Serving fails when one shard is killed this many times in a row before it is up, as for lack of memory.
MAX_DEATHS_AT_START = 8


def serve(specs: Mapping[str, TableSpec], folder: Path, bind: str | None, shards: int = 1) -> None:
    """Serve these tables until SIGINT, SIGTERM or SIGHUP."""
    if not 1 <= shards <= MAX_SHARDS:
        raise InputError(f"--shards must be from 1 to {MAX_SHARDS}, not {shards}")
    if RunFolder(folder).live:
        raise InputError(f"{folder} is in use by a live run")
    addresses = shard_addresses(folder, shards, LOOPBACK) if bind is None else _bind_addresses(bind, shards)
    undivided = divide(folder, specs, shards)
    folder.mkdir(parents=True, exist_ok=True)
    keys = Keys.of(folder)

    def announce(addresses: list[str]) -> None:
        # Clients cannot connect to "every interface", so they are given this machine's name.
        named = tuple(re.sub(r"//(\*|0\.0\.0\.0):", f"//{socket.gethostname()}:", each) for each in addresses)
        keys.grant(folder, named[0], shards=named if shards > 1 else (), undivided=undivided)
        where = ", ".join(addresses)
        print(f"Serving {', '.join(specs)} at {where}. Connect with {folder / 'connection.json'}", flush=True)

    with stop_requests() as requests:
        if shards > 1:
            _serve_shards(specs, folder, addresses, requests, partial(announce, addresses))
            return
        with closing(open_server(specs, folder, addresses[0])) as server:
            announce([server.address])
            while not requests:
                server.step(STEP_SECONDS)


def _serve_shards(
    specs: Mapping[str, TableSpec], folder: Path, addresses: list[str], requests: list[str], on_up: Callable[[], None]
) -> None:
    """Run each shard in a child process, and start a killed one again. An error in any of them ends all."""
    context = multiprocessing.get_context("fork")
    errors = context.SimpleQueue()
    servers = SharedCounts(folder / "replay").servers()
    parent = os.getpid()

    def run(shard: int) -> None:
        try:
            with closing(open_server(specs, folder, addresses[shard], shard=shard)) as server:
                while not requests and os.getppid() == parent:  # its own copy of `requests` gets its own signals
                    server.step(STEP_SECONDS)
        except (InputError, OSError) as error:
            errors.put(error)

    def start(shard: int) -> multiprocessing.process.BaseProcess:
        process = context.Process(target=run, args=(shard,))
        process.start()
        return process

    processes = [start(shard) for shard in range(len(addresses))]
    deaths_at_start = [0] * len(processes)
    up = False
    try:
        while not requests and errors.empty():
            pids = [counts.pid for counts in servers.read()]
            if not up and all(pids):
                up = True
                on_up()
            for shard, process in enumerate(processes):
                if process.exitcode is None or requests or not errors.empty():
                    continue
                deaths_at_start[shard] = 0 if pids[shard] == process.pid else deaths_at_start[shard] + 1
                if process.exitcode > 0 or deaths_at_start[shard] >= MAX_DEATHS_AT_START:
                    raise RunError(f"shard {shard} cannot go on: its process ended with code {process.exitcode}")
                print(f"Restarting shard {shard}", flush=True)
                processes[shard] = start(shard)
            time.sleep(STEP_SECONDS)
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()
    if not errors.empty():
        raise errors.get()


def _bind_addresses(bind: str, shards: int) -> list[str]:
    """Turn `--bind` into a ZeroMQ address for each shard, on consecutive ports. ZeroMQ cannot bind to a host name."""
    parts = re.fullmatch(r"(?:tcp://)?([\w.*-]+):(\d{1,5})", bind)
    if not parts or int(parts[2]) > MAX_PORT:
        raise InputError(f"--bind takes HOST:PORT or tcp://HOST:PORT, not {bind!r}")
    host = parts[1]
    ports = range(int(parts[2]), int(parts[2]) + shards)
    if shards > 1 and not (ports[0] and ports[-1] <= MAX_PORT):
        raise InputError(f"--bind {bind}: {shards} shards take consecutive ports, which must be from 1 to {MAX_PORT}")
    try:
        host = host if host == "*" else socket.gethostbyname(host)
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(f"--bind {bind}: {error}") from None
    return [f"tcp://{host}:{port}" for port in ports]
