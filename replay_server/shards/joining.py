"""Joins the journals of a replay folder's shards into that of one server, which can then sweep over all the items."""

import heapq
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from protocol.tables import TableSpec
from protocol.transport import wire
from protocol.transport.packing import unpack
from replay_server.journal import Journal
from replay_server.journalled_table import JournalledTable
from replay_server.shards.integrity import MARKER
from replay_server.shards.layout import Layout, shard_folder


def join_shards(folder: Path, specs: Mapping[str, TableSpec]) -> None:
    """Rewrite `folder` as if one server had taken all the chunks. A crash may lose items, so give it a copy."""
    layout = Layout.stored(folder)
    if layout.shards == 1:
        return
    for name in layout.tables:
        spec = specs[name]
        parts = [shard_folder(folder, shard) / "tables" / name for shard in range(layout.shards)]
        messages = heapq.merge(*(_messages(part, spec) for part in parts), key=lambda message: message[0])
        with closing(JournalledTable(name, spec, folder / "joined", 1, np.random.default_rng(0))) as joined:
            for _, message, steps in messages:
                joined.add(message, steps)
        shutil.rmtree(parts[0])
        (folder / "joined").rename(parts[0])
    for shard in range(1, layout.shards):
        shutil.rmtree(shard_folder(folder, shard))
    shutil.rmtree(folder / "shared", ignore_errors=True)
    (folder / "shards.json").unlink()
    (folder / MARKER).unlink(missing_ok=True)


def _messages(folder: Path, spec: TableSpec) -> Iterator[tuple[int, wire.Message, int]]:
    """A shard's stored messages, with the updates that its snapshot has. Each has its place and environment steps."""
    with closing(Journal(folder, spec)) as journal:
        saved = journal.read_snapshot()
        if saved is None:
            return
        first = saved.state.first
        env_steps = 0
        for _, entry, message in journal.read(first.item, saved.state.stop.item):
            arrays = message.arrays
            item_rows = np.flatnonzero(unpack(arrays["item"]))
            if entry.position.item + len(item_rows) <= first.item:
                continue
            for name, values in saved.columns.items():
                column = arrays[name] = unpack(arrays[name]).copy()
                if name == "priority":
                    rows, start = item_rows, entry.position.item - first.item
                else:
                    rows, start = np.arange(len(column)), entry.position.row - first.row
                saved_at = start + np.arange(len(rows))
                known = (saved_at >= 0) & (saved_at < len(values))
                column[rows[known]] = values[saved_at[known]]
            place = entry.position.item if entry.place is None else entry.place
            # Without its sender, or the joined table could take it for a retry.
            yield place, wire.Message(wire.Header(wire.VERSION), arrays), entry.env_steps - env_steps
            env_steps = entry.env_steps
