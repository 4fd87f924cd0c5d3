"""Notices a shard's folder that was emptied, or replaced by another's. Each folder's shard.json says whose it is."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from protocol.errors import InputError
from protocol.formats import files
from replay_server.records import TornError, read_records
from replay_server.shards.counts import SharedCounts
from replay_server.shards.layout import Layout, shard_folder

FORMAT = 1
MARKER = "shard.json"
RESTORE = "Restore it from a copy"


class _Marker(Struct, frozen=True):
    format: int
    replay: str  # `Layout.id`
    shard: int
    tables: tuple[str, ...]  # those that it has opened


def mark(folder: Path, layout: Layout, shard: int) -> None:
    """Record in a shard's folder whose it is, and which tables it has now."""
    own = shard_folder(folder, shard)
    own.mkdir(exist_ok=True)
    tables = sorted(path.parent.name for path in own.glob("tables/*/snapshot"))
    files.write_json(own / MARKER, _Marker(FORMAT, layout.id, shard, tuple(tables)))


def check_all(folder: Path, layout: Layout, shards: int) -> None:
    """Refuse to open the stored `layout` as `shards` shards, if one has lost files or holds another's.

    A table whose folder was deleted from every shard starts empty, as on a single server.
    """
    folders = [shard_folder(folder, shard) for shard in range(shards)]
    if layout.shards > 1:
        present = {path.name for own in folders for path in own.glob("tables/*")}
        for shard in range(layout.shards):
            check_shard(folder, layout, shard, present)
    for name in {path.name for own in folders[1:] for path in own.glob("tables/*")}:
        _check_distinct([own / "tables" / name for own in folders])
    for own in folders[layout.shards :]:
        if any(own.glob("tables/*/*.segment")):
            raise InputError(f"{own} holds items, but is no shard of {folder}. Move it away")


def check_shard(folder: Path, layout: Layout, shard: int, tables: Collection[str]) -> None:
    """Refuse a shard's folder that is another's, or that has lost one of these tables."""
    own = shard_folder(folder, shard)
    opened: Collection[str]
    if layout.id:
        if not (own / MARKER).exists():
            raise InputError(f"{own / MARKER} is missing, so {own} may have lost its items. {RESTORE}")
        marker = files.read_json(own / MARKER, _Marker, FORMAT)
        if marker.replay != layout.id:
            raise InputError(f"{own} is a shard of another replay folder. {RESTORE}")
        if marker.shard != shard:
            raise InputError(f"{own} is a copy of shard {marker.shard}. {RESTORE}")
        opened = marker.tables
    else:
        opened = layout.tables if _has_opened(folder, shard) else ()
    for name in opened:
        snapshot = own / "tables" / name / "snapshot"
        if name in tables and not snapshot.exists():
            raise InputError(
                f"{snapshot} is missing, and its items with it. {RESTORE}, "
                f"or delete tables/{name} in every shard to start empty"
            )


def _has_opened(folder: Path, shard: int) -> bool:
    """Whether a shard without a marker has ever opened. Its folder is also empty if its first launch ended early."""
    if (shard_folder(folder, shard) / "server.json").exists():
        return True
    try:
        return bool(SharedCounts(folder).servers().read()[shard].pid)
    except (OSError, ValueError, IndexError):  # the last launch's counts were not kept
        return any(folder.glob("**/tables/*/*.segment"))


def _check_distinct(parts: list[Path]) -> None:
    """Refuse parts of a table that begin with the same record, which has its sender's id and its place in the table."""
    owners: dict[bytes, Path] = {}
    for part in parts:
        segments = sorted(part.glob("*.segment"))
        with suppress(TornError):
            if segments and (frames := next(read_records(segments[0]), None)):
                owner = owners.setdefault(b"".join(frames), part)
                if owner != part:
                    raise InputError(f"{part} and {owner} hold the same items, so one is a copy. Restore the original")
