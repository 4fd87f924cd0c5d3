"""Prepares a folder's replay for a launch, and opens each of its shards. It imports no torch."""

import logging
import os
import secrets
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from protocol.formats import files
from protocol.formats.run_folder import RunFolder
from protocol.shards import divisible
from protocol.tables import TableSpec
from protocol.transport.access import Access, Keys, free_address
from replay_server.server import LOCK_SECONDS, ReplayServer
from replay_server.shards.counts import SharedCounts
from replay_server.shards.integrity import check_all, mark
from replay_server.shards.layout import Layout
from replay_server.shards.server import Shard


def divide(
    folder: Path, specs: Mapping[str, TableSpec], shards: int, undivided: Collection[str] = ()
) -> tuple[str, ...]:
    """Lay out `folder`/replay for `shards` shards, before any starts. Returns the tables that the first keeps whole."""
    replay = folder / "replay"
    divided = divisible(specs, undivided)
    whole = tuple(name for name in specs if name not in divided)
    stored = Layout.stored(replay)
    stored.check_change(replay, shards, whole)
    if shards == 1:
        return ()
    for name, spec in specs.items():
        spec.check(name)
    replay.mkdir(parents=True, exist_ok=True)
    lock = files.lock(replay / "lock", "another replay server", patience=LOCK_SECONDS)
    try:
        check_all(replay, stored, shards)
        tables = tuple(dict.fromkeys([*stored.tables, *divided]))
        layout = Layout(shards=shards, tables=tables, id=stored.id or secrets.token_hex(8))
        for shard in range(shards):
            mark(replay, layout, shard)
        layout.store(replay)
        SharedCounts(replay).create(layout)
    finally:
        os.close(lock)
    return whole


def shard_addresses(folder: Path, shards: int, host: str) -> list[str]:
    """A free address on `host` for each shard: the one that it had before, if possible."""
    addresses = [free_address(folder, "replay", host)]
    for shard in range(1, shards):
        addresses.append(free_address(folder, shard, host, taken=addresses))
    return addresses


def prepare_replay(
    folder: Path,
    specs: Mapping[str, TableSpec],
    shards: int,
    host: str,
    *,
    undivided: Collection[str] = (),
    supervisor: str = "",
    act: bool = False,
) -> Access:
    """Lay out a run's replay, choose the addresses on `host`, and write the access files. Returns control.json's."""
    whole = divide(folder, specs, shards, undivided)
    addresses = shard_addresses(folder, shards, host)
    act_address = free_address(folder, "act", host, taken=addresses) if act else ""
    weights = free_address(folder, "weights", host, taken=[*addresses, act_address])
    listed = tuple(addresses) if shards > 1 else ()
    Keys.of(folder).grant(folder, addresses[0], supervisor, act_address, weights, listed, whole)
    return Access.read(folder / "control.json")


def open_server(
    specs: Mapping[str, TableSpec],
    folder: Path,
    address: str,
    seed: int | None = None,
    weights_address: str = "",
    shard: int | None = None,
) -> ReplayServer:
    """Open the only server, or one shard, which journals to `folder`/replay and logs to standard output."""
    log = logging.getLogger("repertory.replay")
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO)
    if shard is None:
        return ReplayServer(specs, folder / "replay", address, Keys.of(folder), seed, weights_address)
    return Shard(specs, folder / "replay", address, Keys.of(folder), seed, weights_address, shard)


def open_run_shard(
    specs: Mapping[str, TableSpec], folder: RunFolder, access: Access, seed: int, shard: int
) -> ReplayServer:
    """Open a shard of a training run. It refuses values that are not finite, and logs the tables that it restored."""
    address = access.shards[shard] if shard else access.replay
    weights_address = "" if shard else access.weights
    server = open_server(specs, folder.path, address, seed, weights_address, shard if access.shards else None)
    server.finite_only = True
    where = f" in shard {shard}" if access.shards else ""
    for name, (size, inserted) in server.stored().items():
        if inserted:
            folder.log(f"Restored replay's table {name}{where}: {size:,} items, of {inserted:,} inserted")
    return server
