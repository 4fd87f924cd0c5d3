"""Many protocol clients add numbered chunks to shards that are killed in turn. Then every stored chunk is read back."""

import argparse
import os
import resource
import signal
import time
from collections import Counter

import numpy as np
from serving import served

import repertory
from protocol.messages import AddExperience
from protocol.tables import Chunks
from protocol.transport.access import Access
from protocol.transport.channel import Channel, Ticket
from protocol.transport.routing import open_link

CHUNK_STEPS = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--clients", type=int, default=1000)
parser.add_argument("--shards", type=int, default=4)
parser.add_argument("--minutes", type=float, default=5)
parser.add_argument("--kill-seconds", type=float, default=30, help="Time between two kills.")
arguments = parser.parse_args()
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

with (
    served(shards=arguments.shards, capacity=50_000_000) as (folder, _),
    repertory.connect(folder / "connection.json", timeout=600) as auditor,
):
    access = Access.read(folder / "connection.json")
    channels = [Channel(open_link(access), patience=600) for _ in range(arguments.clients)]
    unanswered: dict[Channel, Ticket] = {}
    sent = kills = 0
    began = time.monotonic()
    while (running := time.monotonic() < began + 60 * arguments.minutes) or unanswered:
        for channel in channels:
            channel.poll(0.0)
            if channel in unanswered and unanswered[channel].answered():
                unanswered.pop(channel).result()
            if running and channel not in unanswered:
                unanswered[channel] = channel.send(
                    AddExperience("steps"), Chunks({"chunk": np.full(CHUNK_STEPS, sent)}).arrays()
                )
                sent += 1
        if running and time.monotonic() > began + (kills + 1) * arguments.kill_seconds:
            os.kill(auditor.status()["shards"][kills % arguments.shards]["pid"], signal.SIGKILL)
            kills += 1
    for channel in channels:
        channel.close()

    rows: Counter[int] = Counter()
    while True:
        batch = auditor.sample_sequences("steps", 100_000)
        rows.update(batch.data["chunk"].tolist())
        if batch.sweep_end:
            break
    restarts = sum(shard["epoch"] - 1 for shard in auditor.status()["shards"])
    lost = sum(rows[number] < CHUNK_STEPS for number in range(sent))
    doubled = sum(count > CHUNK_STEPS for count in rows.values())
    print(f"{arguments.clients:,} clients, {kills} kills and {restarts} restarts of {arguments.shards} shards")
    print(f"Of {sent:,} acknowledged chunks, {lost} are lost and {doubled} doubled")
    raise SystemExit(bool(lost or doubled))
