"""Checks a run's replay journal before `resume` or `fit` relies on it, and clears it of NaN and infinity."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from protocol import wire
from protocol.errors import InputError
from protocol.files import write_atomically
from protocol.finite import FINITE_FIELDS
from protocol.packing import Array, Packed
from protocol.run_folder import RunFolder
from replay_server.records import TornError, encode_record, read_records
from replay_server.snapshot import Snapshot


def check_replay(folder: RunFolder, tables: Iterable[str]) -> list[Path]:
    """Refuse a journal with a missing or damaged file. Returns the segments to `mend`, relative to `replay/`."""
    poisoned = []
    try:
        for table in (folder.replay / "tables" / name for name in tables):
            for needed in (table, folder.replay / "server.json"):
                if not needed.exists():
                    raise InputError(f"{needed} is missing")
            Snapshot.read(table / "snapshot")
            for segment in sorted(table.glob("*.segment")):
                if any(found for frames in _records(segment) for found in _not_finite(frames)):
                    poisoned.append(segment.relative_to(folder.replay))
    except InputError as error:
        raise InputError(
            f"{error}. Restore replay/ from a copy, or start a new run from the weights with --init-from {folder.path}"
        ) from None
    return poisoned


def mend(folder: RunFolder, segments: Iterable[Path]) -> list[str]:
    """Set each NaN and infinity to 0, so that every item keeps its number. Returns lines for the log."""
    counts: Counter[str] = Counter()
    for path in (folder.replay / segment for segment in segments):
        records = []
        for frames in _records(path):
            mended = list(frames)
            for place, field, values in _not_finite(frames):
                counts[field] += int(np.count_nonzero(~np.isfinite(values)))
                mended[place] = np.nan_to_num(values, nan=0, posinf=0, neginf=0).tobytes()
            records.append(encode_record(mended))
        whole = b"".join(records)
        write_atomically(path, whole + path.read_bytes()[len(whole) :])  # a torn tail is the server's to report
    return [
        f"Warning: replay held NaN or infinity in {field!r}, which no update survives. Values set to 0: {count:,}"
        for field, count in counts.items()
    ]


def _records(segment: Path) -> Iterator[wire.Frames]:
    try:
        yield from read_records(segment)
    except TornError:
        if segment != max(segment.parent.glob("*.segment")):  # a crash may tear only the newest
            raise


def _not_finite(frames: wire.Frames) -> Iterator[tuple[int, str, Array]]:
    """The frame's number, the field and the values of each column of a record that holds NaN or infinity."""
    for place, (name, column) in enumerate(wire.decode(frames).arrays.items(), 1):
        field = name.partition("/")[2]
        if field in FINITE_FIELDS and not isinstance(column, Packed) and not np.isfinite(column).all():
            yield place, field, column
