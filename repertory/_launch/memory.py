"""Estimates the memory and disk that replay will need, and refuses a run that would not fit."""

import shutil
from pathlib import Path

import psutil
from rich.filesize import decimal

from protocol.algorithm import Algorithm
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.settings import Section
from protocol.tables import ITEM_OVERHEAD, Field
from protocol.task import Task

# A container's memory limit, which may be far below the machine's free memory.
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def replay_bytes(algorithm: Algorithm[Section]) -> int:
    """Estimate the bytes of one task's tables when full, and refuse a table too small for one chunk.

    Frames are assumed to compress as well as the environment's first few did.
    """
    task = algorithm.task
    cut = algorithm.cut
    step_limit = algorithm.run.stop.steps
    total = 0
    for spec in algorithm.tables().values():
        fields = {name: field for name, field in spec.fields.items() if not field.per_chunk}
        row = sum(_stored_bytes(task, name, field) for name, field in fields.items())
        chunk = row * (cut.before + cut.length + cut.after) + ITEM_OVERHEAD * cut.items
        least = 1 if cut.unroll else cut.length + cut.after
        if spec.capacity < least:
            raise InputError(f"replay.capacity ({spec.capacity:,}) is below one chunk ({least:,})")
        if 0 < spec.max_bytes < chunk:
            raise InputError(f"replay.max_bytes ({spec.max_bytes:,}) is below one chunk ({chunk:,} bytes)")
        needed = spec.capacity * chunk // cut.items
        if step_limit:  # the run may end before the table is full
            needed = min(needed, step_limit * chunk // cut.length)
        if spec.max_bytes:
            needed = min(needed, spec.max_bytes)
        total += needed
    return total


def _stored_bytes(task: Task, name: str, field: Field) -> int:
    if task.spaces and name in task.images:
        return task.spaces.stored_bytes[name]
    return task.stored_frame_bytes if field == task.observation_fields["observation"] else field.nbytes


def check_room(experiment: Experiment, folder: Path) -> str:
    """Refuse replay that would exceed free memory, or the free disk at `folder`. Returns a line for the log."""
    needed = sum(map(replay_bytes, experiment.algorithms.values()))
    memory = psutil.virtual_memory().available
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdecimal():
        memory = min(memory, int(limit))
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    # On resume, the journal that is already on disk is part of what is needed.
    disk = shutil.disk_usage(existing).free + sum(path.stat().st_size for path in folder.glob("replay/**/tables/*/*"))
    for room, what in ((memory, "memory"), (disk, "disk")):
        if needed > room:
            raise InputError(
                f"replay would need {decimal(needed)} of {what}, and {decimal(room)} is free. "
                "Lower replay.capacity, or set replay.max_bytes"
            )
    return f"Replay will need about {decimal(needed)} of memory, of {decimal(memory)} free, and as much disk"
