"""The processor time of one replay server, and of each of several shards, under the same fixed load of Pong.

The load is that of `apex-atari`: messages of 16 chunks of 100 steps, prioritized batches with two stacks of four
frames, six batches in flight, and their new priorities in one update.
"""

import argparse
from contextlib import closing

import numpy as np
import psutil
from serving import served
from steps import pong_steps

from protocol.messages import AddExperience, Sample, ServerStatus, Status, UpdateExperience
from protocol.tables import Chunks, Window
from protocol.transport.access import Access
from protocol.transport.channel import Channel
from protocol.transport.packing import unpack
from protocol.transport.routing import open_link

MESSAGE_STEPS = 1600
PREFETCH = 6
WARM_UP_MESSAGES = 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shards", type=int, default=4)
parser.add_argument("--messages", type=int, default=200, help=f"Each has {MESSAGE_STEPS} steps.")
parser.add_argument("--batch", type=int, default=512)
parser.add_argument("--samples-per-insert", type=float, default=4)
arguments = parser.parse_args()
chunks = Chunks(pong_steps(MESSAGE_STEPS), np.full(MESSAGE_STEPS // 100, 100)).arrays()
steps = Window((0, 1, 2), mask=False)
windows = {"observation": Window((0, 3), 4, mask=False), "reward": steps, "done": steps}
sample = Sample("steps", arguments.batch, fields=["action"], windows=windows)


def load(channel: Channel, messages: int, samples_per_insert: float) -> None:
    random = np.random.default_rng(0)
    owed = 0.0
    for _ in range(messages):
        channel.call(AddExperience("steps"), chunks)
        owed += MESSAGE_STEPS * samples_per_insert
        while owed >= PREFETCH * sample.count:
            owed -= PREFETCH * sample.count
            tickets = [channel.send(sample) for _ in range(PREFETCH)]
            for ticket in tickets:
                channel.wait(ticket.answered)
            ids = np.concatenate([unpack(ticket.result().arrays["ids"]) for ticket in tickets])
            channel.call(UpdateExperience("steps"), {"ids": ids, "priority": random.random(len(ids))})


def seconds_used(shards: int) -> list[float]:
    """Each server process's processor time for the load, with ZeroMQ's and the journal's threads."""
    with (
        served(shards=shards, capacity=200_000, order="priority") as (folder, _),
        closing(Channel(open_link(Access.read(folder / "connection.json")))) as channel,
    ):
        status = channel.call(Status()).body(ServerStatus)
        processes = [psutil.Process(server.pid) for server in status.shards or [status]]
        load(channel, WARM_UP_MESSAGES, PREFETCH * sample.count / MESSAGE_STEPS / 2)
        before = [sum(process.cpu_times()[:2]) for process in processes]
        load(channel, arguments.messages, arguments.samples_per_insert)
        return [sum(process.cpu_times()[:2]) - used for process, used in zip(processes, before, strict=True)]


(alone,) = seconds_used(1)
divided = seconds_used(arguments.shards)
inserted = arguments.messages * MESSAGE_STEPS
print(f"{inserted:,} steps, and {arguments.samples_per_insert:g} samples for each in batches of {arguments.batch}")
print(f"One server: {alone:.2f} s, {1e6 * alone / inserted:.1f} µs a step")
print(f"{arguments.shards} shards: {', '.join(f'{seconds:.2f} s' for seconds in divided)}")
print(f"The busiest uses {max(divided) / alone:.1%} of one server's time, and all together {sum(divided) / alone:.0%}")
