"""cpprb's prioritized buffer, in the sampler's own process: the bound for a program that needs no server."""

import numpy as np
from cpprb import PrioritizedReplayBuffer
from support.steps import SMALL_TABLE, small_steps
from support.timing import rate, report

steps = small_steps(SMALL_TABLE, 25)
fields = {name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in steps.items()}
buffer = PrioritizedReplayBuffer(SMALL_TABLE, fields, alpha=1.0)
buffer.add(**steps)
ids, priorities = buffer.sample(256)["indexes"].copy(), np.full(256, 2.0, np.float32)
rows = [{name: column[row] for name, column in steps.items()} for row in range(5000)]


def insert():
    for row in rows:
        buffer.add(**row)
    return len(rows)


report(
    {
        "sample 25": rate(lambda: len(buffer.sample(256)["indexes"])),
        "update": rate(lambda: buffer.update_priorities(ids, priorities) or 256),
        "insert 25": rate(insert),
    }
)
