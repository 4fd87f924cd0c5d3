"""Replay benchmarks without a peer: a table of ten million steps, latency beside writers, and the prefetcher's rate."""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from support.serving import fill, served
from support.steps import PONG_TABLE, small_steps
from support.timing import rate, report

import repertory
from learner.update import TrainingContext
from protocol.devices import prepare_process
from protocol.interfaces.job import Read
from protocol.settings import LearnerSettings
from protocol.transport.access import Access
from protocol.transport.channel import Channel
from protocol.transport.link import SocketLink
from protocol.transport.stream import Stream
from repertory import Window

WRITERS, WRITER_STEPS_PER_SECOND = 4, 25_000
PREFETCH = 6


def growth(millions):
    """Sampling rate, memory per step and recovery time of a table with this many million steps."""
    table = {"capacity": millions * 10**6, "order": "priority"}
    with tempfile.TemporaryDirectory() as scratch:
        with (
            served(Path(scratch), **table) as (folder, server),
            repertory.connect(folder / "connection.json") as replay,
        ):
            memory = fill(replay, server, small_steps(10_000, 25), millions * 10**6, chunk=1000)
            batches = replay.stream("steps", 256)
            sampling = rate(lambda: len(next(batches).ids))
        began = time.monotonic()
        with served(Path(scratch), **table):
            recovery = time.monotonic() - began
    return {f"sample {millions}M": sampling, f"memory {millions}M": memory, f"recovery {millions}M": recovery}


def write(folder):
    """Insert steps at a fixed rate until killed."""
    steps, began = small_steps(100, 25), time.monotonic()
    with repertory.connect(folder / "connection.json") as replay:
        for sent in range(0, 10**9, 100):
            replay.add("steps", steps)
            time.sleep(max(0, began + sent / WRITER_STEPS_PER_SECOND - time.monotonic()))


def latency():
    """Latency of SAMPLE in milliseconds, while other processes insert steps."""
    with served(capacity=10**6, order="priority") as (folder, _):
        writers = [multiprocessing.Process(target=write, args=[folder], daemon=True) for _ in range(WRITERS)]
        for writer in writers:
            writer.start()
        with repertory.connect(folder / "connection.json") as replay:
            replay.sample("steps", 256)
            times, before = [time.monotonic()], replay.status()["tables"]["steps"]["inserted"]
            while times[-1] < times[0] + 12:  # past a snapshot, and past the table's capacity
                replay.sample("steps", 256)
                times.append(time.monotonic())
            inserts = (replay.status()["tables"]["steps"]["inserted"] - before) / (times[-1] - times[0])
        for writer in writers:
            writer.kill()
    median, tail = np.percentile(1000 * np.diff(times), [50, 99])
    return {"latency median": median, "latency p99": tail, "latency inserts": inserts}


def prefetching(pong):
    """Items per second as the learner's tensors, with no updates. An item is two stacks of four frames."""
    prepare_process(1)
    with served(capacity=10**6, order="priority") as (folder, server):
        with repertory.connect(folder / "connection.json") as replay:
            fill(replay, server, pong, PONG_TABLE)
        access, settings = Access.read(folder / "connection.json"), LearnerSettings()
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        channel, context = Channel(SocketLink(access.replay, access)), TrainingContext(settings, device)
        read = Read("steps", 512, None, {"observation": Window((0, 1), 4, mask=False)})
        stream = Stream(channel, read.request())

        def take():
            stream.ask_ahead(PREFETCH)
            return len(context.to_device(stream.take()).data["observation"])

        return {"feed": rate(take)}


def main() -> None:
    report(latency() | growth(1) | growth(10) | prefetching(dict(np.load(f"{sys.argv[1]}/pong.npz"))))


if __name__ == "__main__":
    main()
