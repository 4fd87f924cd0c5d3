"""Kills a random role of a `rainbow-minatar` run every 30 s, and audits replay, memory, disk and open files."""

import argparse
import random
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from commands import REPERTORY, score_line, start_training
from witness import Witness, faults

from protocol.formats.run_folder import RunFolder, RunStatus
from protocol.transport import wire
from replay_server.records import TornError, read_records

ROLES = ("actors", "evaluators", "learners", "replay", "supervisor")
PERIOD = 30


def journalled_versions(folder: RunFolder) -> Iterator[int]:
    """The `weights_version` of each chunk in the journal, which is where the witness puts its chunks' numbers."""
    for segment in sorted(folder.replay.glob("**/tables/steps/*.segment")):
        with suppress(TornError, FileNotFoundError):  # it is being written, or has just been evicted
            for frames in read_records(segment):
                yield from np.asarray(wire.decode(frames).arrays["chunk/weights_version"]).tolist()


def footprint(supervisor: int, folder: RunFolder) -> tuple[float, float, int]:
    """Megabytes of memory and of disk that the run uses, and its number of open files."""
    memory = files = disk = 0
    for process in (psutil.Process(supervisor), *psutil.Process(supervisor).children(recursive=True)):
        with suppress(psutil.Error):
            memory += process.memory_info().rss
            files += process.num_fds()
    for path in folder.path.rglob("*"):
        with suppress(FileNotFoundError):
            disk += path.stat().st_size
    return memory / 1e6, disk / 1e6, files


def wait_until_training(folder: RunFolder) -> RunStatus:
    """Wait until the run is training, with its actors and its evaluator up."""
    while True:
        status = folder.status() if (folder.path / "status.json").exists() else None
        if status and status.state == "training" and any(actor.pid for actor in status.actors) and status.evaluators:
            return status
        if status and status.state == "failed":
            raise SystemExit(status.reason)
        time.sleep(0.2)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("--minutes", type=float, default=20)
parser.add_argument("--shards", type=int, default=1)
arguments = parser.parse_args()
folder = RunFolder(arguments.run)
began = time.monotonic()
dice = random.Random(0)
process = start_training(
    "rainbow-minatar", folder.path, f"--minutes={arguments.minutes}", f"--set=replay.shards={arguments.shards}"
)
wait_until_training(folder)
witness = Witness(folder.path, pause=0.1)
kills = Counter[str]()
audited = 0
inserted = 0
lost = {}
for turn in range(1, int(60 * arguments.minutes / PERIOD)):
    time.sleep(max(0.0, began + turn * PERIOD - time.monotonic()))
    status = wait_until_training(folder)
    # Audit the chunks acknowledged since before the last kill. The table is too large to have evicted them yet.
    acknowledged = witness.acknowledged
    numbers = range(audited + 1, acknowledged + 1)
    audited = acknowledged
    lost |= faults(journalled_versions(folder), numbers)
    inserted_before = inserted
    inserted = sum(shard.tables["steps"].inserted for shard in status.replay)
    if inserted < inserted_before:
        raise SystemExit("the server has forgotten inserts")
    role = dice.choice(ROLES)
    memory, disk, files = footprint(status.pid, folder)
    print(f"{turn * PERIOD:5} s: {memory:.0f} MB memory, {disk:.0f} MB disk, {files} files. Kill {role}", flush=True)
    kills[role] += 1
    # The witness is listed among the actors, with no process id.
    processes = [status] if role == "supervisor" else [one for one in getattr(status, role) if one.pid]
    psutil.Process(dice.choice(processes).pid).kill()
    if role == "supervisor":
        process.wait()
        process = subprocess.Popen([*REPERTORY, "resume", str(folder.path)], stdout=subprocess.DEVNULL)
time.sleep(PERIOD / 2)
witness.stop()
lost |= faults(journalled_versions(folder), range(audited + 1, witness.acknowledged + 1))
if process.wait():
    raise SystemExit("the run failed")
print(
    f"Kills: {dict(kills)}. Of {witness.acknowledged:,} acknowledged chunks, not there exactly once: {lost or 'none'}"
)
print(score_line(folder.path, time.monotonic() - began))
