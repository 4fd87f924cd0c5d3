"""Reverb, with its server in a process of its own. Fields are packed in one column, its fastest form."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import reverb
import tensorflow as tf
from reverb import structured_writer
from support.steps import PONG_TABLE, SMALL_TABLE, small_steps
from support.timing import rate, report

TABLE = "steps"


def serve(shape):
    selectors = (reverb.selectors.Prioritized(1.0), reverb.selectors.Fifo())
    limiter, signature = reverb.rate_limiters.MinSize(1), {"step": tf.TensorSpec(shape, tf.uint8)}
    server = reverb.Server([reverb.Table(TABLE, *selectors, SMALL_TABLE, limiter, signature=signature)])
    print(server.port, flush=True)
    sys.stdin.read()


@contextmanager
def served(*shape):
    command = [sys.executable, __file__, "serve", *map(str, shape)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield reverb.Client(f"127.0.0.1:{int(server.stdout.readline())}"), psutil.Process(server.pid)
        server.kill()


def writer_for(client, frames):
    pattern = structured_writer.pattern_from_transform(
        {"step": None}, lambda step: {"step": step["step"][-frames:] if frames > 1 else step["step"][-1]}
    )
    writer = client.structured_writer([structured_writer.create_config(pattern, TABLE)])

    def insert(rows):
        for row in rows:
            writer.append({"step": row})
        writer.flush()
        return len(rows)

    return insert


def fill(insert, server, rows, count):
    """Returns the server's growth for each step."""
    insert(rows)
    before = server.memory_info().rss
    inserted = sum(insert(rows) for _ in range(count // len(rows)))
    return (server.memory_info().rss - before) / inserted


def sampling(client, count):
    """The best of several forms of dataset. On two cores, what counts most is to have several streams at once."""

    def batched(depth, workers=-1):
        dataset = reverb.TrajectoryDataset.from_table_signature(client.server_address, TABLE, depth * count, workers)
        return dataset.batch(count)

    def interleaved(streams):
        return tf.data.Dataset.range(streams).interleave(
            lambda _: batched(2), streams, num_parallel_calls=streams, deterministic=False
        )

    def items_per_second(dataset):
        batches = iter(dataset.prefetch(2))
        return rate(lambda: len(next(batches).data["step"].numpy()))

    forms = [batched(2), batched(16), batched(4, workers=2), batched(4, workers=4), interleaved(2), interleaved(4)]
    return max(map(items_per_second, forms))


def updating(client):
    priorities = {sample.info.key: 2.0 for sample in client.sample(TABLE, 256, emit_timesteps=False)}
    return rate(lambda: client.mutate_priorities(TABLE, priorities) or len(priorities))


def packed(size):
    columns = [column.reshape(len(column), -1).view(np.uint8) for column in small_steps(5000, size).values()]
    return np.concatenate(columns, axis=1)


def measure(pong):
    figures = {}
    for size in (25, 158):
        with served(size) as (client, server):
            rows, insert = packed(size), writer_for(client, 1)
            figures[f"memory {size}"] = fill(insert, server, rows, SMALL_TABLE)
            figures[f"sample {size}"] = sampling(client, 256)
            if size == 25:  # both our ways to sample face its best dataset, and its update always waits
                figures["plain sample"] = figures["sample 25"]
                figures["update"] = figures["update and wait"] = updating(client)
            figures[f"insert {size}"] = rate(lambda rows=rows, insert=insert: insert(rows))
    with served(5, 84, 84) as (client, server):
        figures["memory pong"] = fill(writer_for(client, 5), server, np.load(pong)["observation"], PONG_TABLE)
        figures["sample pong"] = sampling(client, 32)
    report(figures)


serve(list(map(int, sys.argv[2:]))) if sys.argv[1] == "serve" else measure(f"{sys.argv[1]}/pong.npz")
