"""Repertory's side of the comparison with Reverb, through the public client, with the journal and encryption on."""

import itertools
import sys

import numpy as np
from support.serving import fill, served
from support.steps import PONG_TABLE, SMALL_TABLE, small_steps
from support.timing import rate, report

import repertory
from repertory import Window


def sampling(replay, count, **options):
    batches = replay.stream("steps", count, **options)
    return rate(lambda: len(next(batches).ids))


def updating(replay):
    """Priority updates per second, both without and with waiting for each answer."""
    ids, priorities = itertools.cycle([replay.sample("steps", 256).ids for _ in range(50)]), np.full(256, 2.0)

    def stream():
        for _ in range(100):
            replay.send_update("steps", next(ids), priorities)
        replay.flush()
        return 100 * 256

    return {
        "update": rate(stream),
        "update and wait": rate(lambda: 256 - replay.update("steps", next(ids), priorities)),
    }


def inserting(replay, steps):
    """Steps per second through a writer, appended one at a time as an array and three Python numbers."""
    others = (steps[name].tolist() for name in ("action", "reward", "done"))
    rows, writer = list(zip(steps["observation"], *others, strict=True)), replay.writer("steps", length=1000)

    def insert():
        for observation, action, reward, done in rows:
            writer.append({"observation": observation, "action": action, "reward": reward, "done": done})
        replay.flush()
        return len(rows)

    return rate(insert)


def main() -> None:
    figures, table = {}, {"capacity": SMALL_TABLE, "order": "priority"}
    for size in (25, 158):
        with served(**table) as (folder, server), repertory.connect(folder / "connection.json") as replay:
            steps = small_steps(5000, size)
            figures[f"memory {size}"] = fill(replay, server, steps, SMALL_TABLE)
            figures[f"sample {size}"] = sampling(replay, 256)
            if size == 25:
                figures["plain sample"] = rate(lambda: len(replay.sample("steps", 256).ids))
                figures |= updating(replay)
            figures[f"insert {size}"] = inserting(replay, steps)
    with served(**table) as (folder, server), repertory.connect(folder / "connection.json") as replay:
        figures["memory pong"] = fill(replay, server, dict(np.load(f"{sys.argv[1]}/pong.npz")), PONG_TABLE)
        figures["sample pong"] = sampling(replay, 32, windows={"observation": Window(history=5)})
    report(figures)


if __name__ == "__main__":
    main()
