"""A run's replay journal outside a live run: makes one, checks it for `resume` or `fit`, and migrates an older one."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from deploy.shards import open_server
from protocol.errors import InputError
from protocol.formats import migration
from protocol.formats.files import read_json, write_atomically
from protocol.formats.run_folder import RunFolder
from protocol.interfaces.experiment import Experiment
from protocol.settings import FORMAT
from protocol.shards import divisible
from protocol.transport import wire
from protocol.transport.packing import Column, unpack
from repertory._launch.config import read_toml
from replay_server.journal import MAX_RECORD_ARRAYS
from replay_server.ledger import FORMAT as LEDGER_FORMAT
from replay_server.records import TornError, encode_record, read_records
from replay_server.server import ReplayServer
from replay_server.shards.integrity import RESTORE, check_all
from replay_server.shards.layout import Layout, shard_folder
from replay_server.snapshot import Snapshot


@contextmanager
def new_replay(experiment: Experiment, folder: RunFolder, env_steps: int) -> Iterator[ReplayServer]:
    """Yield the server of an empty replay that counts on from `env_steps`. The run gets it whole or not at all."""
    staging = RunFolder(folder.path / "filling")
    shutil.rmtree(staging.path, ignore_errors=True)
    staging.path.mkdir()
    with closing(open_server(experiment.tables(), staging.path, "tcp://127.0.0.1:*", experiment.run.seed)) as server:
        server.count_earlier_steps(env_steps)
        yield server
    staging.replay.rename(folder.replay)
    shutil.rmtree(staging.path)


def check_replay(folder: RunFolder, tables: Iterable[str]) -> None:
    """Refuse a journal with a missing or damaged file."""
    try:
        layout = Layout.stored(folder.replay)
        check_all(folder.replay, layout, layout.shards)
        for shard in range(layout.shards):
            own = shard_folder(folder.replay, shard)
            if shard and own.is_dir() and not any(own.glob("tables/*")):  # its launch ended before it opened
                continue
            for table in (own / "tables" / name for name in (layout.tables if shard else tables)):
                if not table.exists():
                    raise InputError(f"{table} is missing")
                _check_table(table)
            read_json(own / "server.json", dict, LEDGER_FORMAT)
    except InputError as error:
        cause = str(error).partition(f". {RESTORE}")[0]
        raise InputError(
            f"{cause}. Restore replay/ from a copy, or start a new run from the weights with --init-from {folder.path}"
        ) from None


def check_shards(folder: RunFolder, experiment: Experiment) -> None:
    """Refuse to resume with settings under which some shards' items would be left out."""
    tables = experiment.tables()
    whole = tables.keys() - divisible(tables, experiment.max_lags())
    Layout.stored(folder.replay).check_change(folder.replay, experiment.run.replay.shards, whole)


def _check_table(table: Path) -> None:
    """Check that a table's segments hold all the items in its snapshot."""
    state = Snapshot.read(table / "snapshot").state
    items = 0
    torn = False
    for segment in table.glob("*.segment"):
        try:
            for frames in read_records(segment):
                items += int(np.count_nonzero(unpack(_arrays(frames)["item"])))
        except TornError:  # a half-written last record: the server drops it if a crash explains it
            torn = True
    if items < state.stop.item - state.first.item and not torn:
        raise InputError(f"{table / 'snapshot'}: lists items that no segment holds: a segment is missing or cut short")


def migrate_replay(run: RunFolder, replay: Path) -> list[str]:
    """Bring `replay`, which is the run's own or a copy of it, to today's format. Returns lines for the log.

    Call it before the run's config is written back, as that says which format the run has.
    """
    if read_toml(run.config, FORMAT).get("format", 1) == FORMAT:
        return []
    counts: Counter[str] = Counter()
    for segment in sorted(replay.glob("**/tables/*/*.segment")):
        records = []
        with suppress(TornError):
            for frames in read_records(segment):
                arrays = _arrays(frames)
                migrated = list(frames)  # the header, then one frame for each array
                for name, (values, count) in migration.rows_to_2(arrays).items():
                    counts[name.partition("/")[2]] += count
                    migrated[1 + list(arrays).index(name)] = values.tobytes()
                records.append(encode_record(migrated))
        whole = b"".join(records)
        if not (stored := segment.read_bytes()).startswith(whole):
            write_atomically(segment, whole + stored[len(whole) :])  # a torn tail is the server's to report
    return [
        f"Warning: replay held NaN or infinity in {field!r}, which no update survives. Values set to 0: {count:,}"
        for field, count in counts.items()
    ]


def _arrays(frames: wire.Frames) -> dict[str, Column]:
    """Decode a journal record, which may hold a few more arrays than a message may."""
    return wire.decode(frames, wire.decode_header(frames, MAX_RECORD_ARRAYS)).arrays
