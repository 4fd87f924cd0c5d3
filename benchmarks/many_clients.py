"""Many protocol clients add numbered chunks to shards that are killed in turn. Then every stored chunk is read back."""

import argparse
import multiprocessing
import os
import resource
import signal
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from serving import served

import repertory
from protocol.messages import AddExperience
from protocol.tables import Chunks
from protocol.transport.access import Access
from protocol.transport.channel import Channel, Ticket
from protocol.transport.routing import open_link

CHUNK_STEPS = 4
PROCESSES = 4  # a client takes four files for each shard, and one process may not have enough


def add_chunks(access: Access, clients: int, process: int, end: float) -> range:
    """Keep one chunk in flight for each client until the time `end`. Returns the numbers, all acknowledged."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    channels = [Channel(open_link(access), patience=600) for _ in range(clients)]
    unanswered: dict[Channel, Ticket] = {}
    number = process
    while (running := time.monotonic() < end) or unanswered:
        for channel in channels:
            channel.poll(0.0)
            if channel in unanswered and unanswered[channel].answered():
                unanswered.pop(channel).result()
            if running and channel not in unanswered:
                chunk = Chunks({"chunk": np.full(CHUNK_STEPS, number)})
                unanswered[channel] = channel.send(AddExperience("steps"), chunk.arrays())
                number += PROCESSES
    for channel in channels:
        channel.close()
    return range(process, number, PROCESSES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--kill-seconds", type=float, default=30, help="Time between two kills.")
    arguments = parser.parse_args()
    with (
        served(shards=arguments.shards, capacity=50_000_000) as (folder, _),
        repertory.connect(folder / "connection.json", timeout=600) as auditor,
        ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool,
    ):
        access = Access.read(folder / "connection.json")
        end = time.monotonic() + 60 * arguments.minutes
        writers = [
            pool.submit(add_chunks, access, len(range(process, arguments.clients, PROCESSES)), process, end)
            for process in range(PROCESSES)
        ]
        kills = 0
        while time.monotonic() + arguments.kill_seconds < end:
            time.sleep(arguments.kill_seconds)
            os.kill(auditor.status()["shards"][kills % arguments.shards]["pid"], signal.SIGKILL)
            kills += 1
        sent = [number for writer in writers for number in writer.result()]

        rows: Counter[int] = Counter()
        while True:
            batch = auditor.sample_sequences("steps", 100_000)
            rows.update(batch.data["chunk"].tolist())
            if batch.sweep_end:
                break
        restarts = sum(shard["epoch"] - 1 for shard in auditor.status()["shards"])
    lost = sum(rows[number] < CHUNK_STEPS for number in sent)
    doubled = sum(count > CHUNK_STEPS for count in rows.values())
    print(f"{arguments.clients:,} clients, {kills} kills and {restarts} restarts of {arguments.shards} shards")
    print(f"Of {len(sent):,} acknowledged chunks, {lost} are lost and {doubled} doubled")
    raise SystemExit(bool(lost or doubled))


if __name__ == "__main__":
    main()
