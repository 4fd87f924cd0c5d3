"""How much memory and disk replay will need, and whether the machine has it."""

import shutil
import sys
from pathlib import Path

import psutil
from rich.filesize import decimal

from protocol.algorithm import Algorithm
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.settings import Section
from protocol.tables import ITEM_OVERHEAD

# A container's limit, where the machine's memory would mislead.
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def replay_bytes(algorithm: Algorithm[Section]) -> int:
    """When full. Frames are taken to compress as the environment's first few did."""
    task, cut, steps = algorithm.task, algorithm.cut, algorithm.run.stop.steps
    total = 0
    for spec in algorithm.tables().values():
        fields = [field for field in spec.fields.values() if not field.per_chunk]
        row = sum(task.stored_frame_bytes if field == task.frame else field.nbytes for field in fields)
        chunk = row * (cut.before + cut.length + cut.after) + ITEM_OVERHEAD * cut.items
        least = 1 if cut.unroll else cut.length + cut.after
        if spec.capacity < least:
            raise InputError(f"replay.capacity ({spec.capacity:,}) is below one chunk ({least:,})")
        if 0 < spec.max_bytes < chunk:
            raise InputError(f"replay.max_bytes ({spec.max_bytes:,}) is below one chunk ({chunk:,} bytes)")
        needed = min(spec.capacity * chunk // cut.items, steps * chunk // cut.length if steps else sys.maxsize)
        total += min(needed, spec.max_bytes or needed)
    return total


def check_room(experiment: Experiment, folder: Path) -> str:
    """Returns a line for the log."""
    needed, memory = sum(map(replay_bytes, experiment.algorithms.values())), psutil.virtual_memory().available
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdecimal():
        memory = min(memory, int(limit))
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    disk = shutil.disk_usage(existing).free + sum(path.stat().st_size for path in folder.glob("replay/tables/*/*"))
    for room, what in ((memory, "memory"), (disk, "disk")):
        if needed > room:
            raise InputError(
                f"replay would need {decimal(needed)} of {what}, and {decimal(room)} is free. "
                "Lower replay.capacity, or set replay.max_bytes"
            )
    return f"Replay will need about {decimal(needed)} of memory, of {decimal(memory)} free, and as much disk"
