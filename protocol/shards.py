"""What clients and servers agree on about shards: which tables are divided, and how their figures add up."""

from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from protocol.messages import ServerStatus, TableStatus
from protocol.tables import TableSpec

MAX_SHARDS = 64


def divisible(specs: Mapping[str, TableSpec], undivided: Collection[str] = ()) -> list[str]:
    """The tables that are divided among shards. The others stay whole on the first, as they need one exact order.

    Those are the sweeps, and the tables in `undivided`: for a run, the queues whose lag is bounded.
    """
    return [name for name, spec in specs.items() if spec.order != "sweep" and name not in undivided]


def whole_tables(shards: Iterable[ServerStatus]) -> dict[str, TableStatus]:
    """Add up each table's status over the shards that hold a part of it."""
    tables: dict[str, TableStatus] = {}
    for shard in shards:
        for name, part in shard.tables.items():
            tables[name] = added(tables[name], part) if name in tables else part
    return tables


def added(one: TableStatus, other: TableStatus) -> TableStatus:
    """Two parts of a table as one. Each already gives the whole table's limits, credit and fields."""
    return replace(
        one,
        size=one.size + other.size,
        inserted=one.inserted + other.inserted,
        sampled=one.sampled + other.sampled,
        bytes=one.bytes + other.bytes,
        ignored_updates=one.ignored_updates + other.ignored_updates,
        dropped=one.dropped + other.dropped,
        inserts_per_second=one.inserts_per_second + other.inserts_per_second,
        samples_per_second=one.samples_per_second + other.samples_per_second,
    )
