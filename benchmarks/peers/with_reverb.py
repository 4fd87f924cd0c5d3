"""Reverb, with its server in a process of its own. Fields are packed in one column, its fastest form."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import reverb
import tensorflow as tf
from reverb import structured_writer
from steps import PONG_TABLE, SMALL_TABLE, small_steps
from timing import rate, report

TABLE = "steps"


def serve():
    selectors = (reverb.selectors.Prioritized(1.0), reverb.selectors.Fifo())
    server = reverb.Server([reverb.Table(TABLE, *selectors, SMALL_TABLE, reverb.rate_limiters.MinSize(1))])
    print(server.port, flush=True)
    sys.stdin.read()


@contextmanager
def served():
    with subprocess.Popen([sys.executable, __file__, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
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


def sampling(client, shape, count):
    """The better of two depths of prefetch."""
    shapes, dtypes, rates = {"step": tf.TensorShape(shape)}, {"step": tf.uint8}, []
    for depth in (3, 16):
        dataset = reverb.TrajectoryDataset(client.server_address, TABLE, dtypes, shapes, depth * count)
        batches = dataset.batch(count, drop_remainder=True).prefetch(4).as_numpy_iterator()
        rates.append(rate(lambda batches=batches: len(next(batches).info.key)))
        keys = next(batches).info.key.tolist()
        del batches, dataset
    return max(rates), keys


def updating(client, priorities):
    return rate(lambda: client.mutate_priorities(TABLE, priorities) or len(priorities))


def packed(size):
    columns = [column.reshape(len(column), -1).view(np.uint8) for column in small_steps(5000, size).values()]
    return np.concatenate(columns, axis=1)


def measure(pong):
    figures = {}
    for size in (25, 158):
        with served() as (client, server):
            rows, insert = packed(size), writer_for(client, 1)
            figures[f"memory {size}"] = fill(insert, server, rows, SMALL_TABLE)
            figures[f"sample {size}"], keys = sampling(client, (size,), 256)
            if size == 25:  # it has only the call that waits
                figures["update"] = figures["update and wait"] = updating(client, dict.fromkeys(keys, 2.0))
            figures[f"insert {size}"] = rate(lambda rows=rows, insert=insert: insert(rows))
    with served() as (client, server):
        figures["memory pong"] = fill(writer_for(client, 5), server, np.load(pong)["observation"], PONG_TABLE)
        figures["sample pong"], _ = sampling(client, (5, 84, 84), 32)
    report(figures)


serve() if sys.argv[1] == "serve" else measure(f"{sys.argv[1]}/pong.npz")
