"""What the replay server's work costs: in time, with shards, beside the traffic of weights, and in memory."""

import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import zmq
from support.commands import ask, metrics, score_line, start_training
from support.serving import served
from support.steps import pong_steps, small_steps
from support.subcommands import run_one_of

import repertory
from deploy.shards import open_server, prepare_replay
from protocol.messages import (
    AddExperience,
    GetWeights,
    PutWeights,
    Request,
    Sample,
    ServerStatus,
    Status,
    UpdateExperience,
    WeightsInfo,
)
from protocol.tables import Chunks, TableSpec, Window
from protocol.transport import wire
from protocol.transport.access import LOOPBACK, Access
from protocol.transport.channel import Channel
from protocol.transport.link import SocketLink
from protocol.transport.packing import Column, unpack
from protocol.transport.routing import open_link
from protocol.transport.weights import Download, put_weights

SECONDS, REPEATS = 2.0, 5
WEIGHTS_MEGABYTES = 13  # they fit in one part
RELAYS = 3
MESSAGE_STEPS = 1600
PREFETCH = 6
WARM_UP_MESSAGES = 8


def saturate(
    folder: Path, server: psutil.Process, clients: int, request: Request, arrays: Mapping[str, Column]
) -> tuple[float, float]:
    """Keep one request in flight from each client. Returns replies per second, and server CPU seconds per reply."""
    access, poller = Access.read(folder / "connection.json"), zmq.Poller()
    # Without a client id nothing is taken for a retry, so that one message can be sent again and again.
    frames = wire.encode(wire.Header(wire.VERSION, 1, request.instruction), request, arrays)
    with zmq.Context() as context:
        sockets = [context.socket(zmq.DEALER) for _ in range(clients)]
        for socket in sockets:
            keys = (access.server_key, access.public_key, access.secret_key)
            socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = (key.encode() for key in keys)
            socket.linger = 0
            socket.connect(access.replay)
            socket.send_multipart(frames)
            poller.register(socket, zmq.POLLIN)
        for socket in sockets:
            assert wire.decode(socket.recv_multipart()).header.instruction == "OK"
        began, used, replies = time.monotonic(), sum(server.cpu_times()[:2]), 0
        for socket in sockets:
            socket.send_multipart(frames)
        while time.monotonic() < began + SECONDS:
            for socket, _ in poller.poll():
                socket.recv_multipart(copy=False)
                socket.send_multipart(frames, copy=False)
                replies += 1
        result = replies / (time.monotonic() - began), (sum(server.cpu_times()[:2]) - used) / replies
        for socket in sockets:
            socket.recv_multipart()
            socket.close()
    return result


def median_of(measure: Callable[[], tuple[float, float]]) -> tuple[float, float]:
    rates, costs = zip(*(measure() for _ in range(REPEATS)), strict=True)
    return statistics.median(rates), statistics.median(costs)


def limits() -> None:
    """One server's throughput: with many connections, for inserts of small and large steps, and for weights."""
    add = AddExperience("steps")
    with served(capacity=1_000_000, order="priority") as (folder, server):
        small = Chunks(small_steps(800, 25), np.full(32, 25)).arrays()
        pairs = [[saturate(folder, server, clients, add, small)[0] for clients in (4, 200)] for _ in range(REPEATS)]
        shares = [many / few for few, many in pairs]
        few, many = map(statistics.median, zip(*pairs, strict=True))
        print(f"4 connections: {few:,.0f} messages/s. 200: {many:,.0f}. Share {statistics.median(shares):.0%}", end=" ")
        print(f"({min(shares):.0%} to {max(shares):.0%})")
        rate, cost = median_of(lambda: saturate(folder, server, 4, add, small))
        print(f"CartPole-sized, 800 a message: {800 * rate:,.0f} steps/s, {1e6 * cost / 800:.2f} µs of CPU each")
        access = Access.read(folder / "control.json")
        channel = Channel(SocketLink(access.replay, access))
        for megabytes in (0.5, WEIGHTS_MEGABYTES):
            channel.call(PutWeights(), {"weights": np.zeros(int(megabytes * 1e6), np.uint8)})
            rate, cost = median_of(lambda: saturate(folder, server, 4, GetWeights(), {}))
            print(f"Weights of {megabytes} MB: {rate:,.0f} a second, {1e3 * cost:.2f} ms of CPU each")
    with served(capacity=200_000, order="priority") as (folder, server):
        large = Chunks(pong_steps(800), np.full(8, 100)).arrays()
        rate, cost = median_of(lambda: saturate(folder, server, 4, add, large))
        print(f"Pong, 800 a message: {800 * rate:,.0f} steps/s, {1e6 * cost / 800:.2f} µs of CPU each")


def shards(shards: int = 4, messages: int = 200, batch: int = 512, samples_per_insert: float = 4) -> None:
    """The processor time of one server, and of each of several shards, under the same fixed load of Pong.

    The load is that of `apex-atari`: messages of 16 chunks of 100 steps, prioritized batches with two stacks of four
    frames, six batches in flight, and their new priorities in one update.
    """
    chunks = Chunks(pong_steps(MESSAGE_STEPS), np.full(MESSAGE_STEPS // 100, 100)).arrays()
    steps = Window((0, 1, 2), mask=False)
    windows = {"observation": Window((0, 3), 4, mask=False), "reward": steps, "done": steps}
    sample = Sample("steps", batch, fields=["action"], windows=windows)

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

    def seconds_used(servers: int) -> list[float]:
        """Each server process's processor time for the load, with ZeroMQ's and the journal's threads."""
        with (
            served(shards=servers, capacity=200_000, order="priority") as (folder, _),
            closing(Channel(open_link(Access.read(folder / "connection.json")))) as channel,
        ):
            status = channel.call(Status()).body(ServerStatus)
            processes = [psutil.Process(server.pid) for server in status.shards or [status]]
            load(channel, WARM_UP_MESSAGES, PREFETCH * sample.count / MESSAGE_STEPS / 2)
            before = [sum(process.cpu_times()[:2]) for process in processes]
            load(channel, messages, samples_per_insert)
            return [sum(process.cpu_times()[:2]) - used for process, used in zip(processes, before, strict=True)]

    (alone,) = seconds_used(1)
    divided = seconds_used(shards)
    inserted = messages * MESSAGE_STEPS
    print(f"{inserted:,} steps, and {samples_per_insert:g} samples for each in batches of {batch}")
    print(f"One server: {alone:.2f} s, {1e6 * alone / inserted:.1f} µs a step")
    print(f"{shards} shards: {', '.join(f'{seconds:.2f} s' for seconds in divided)}")
    print(
        f"The busiest uses {max(divided) / alone:.1%} of one server's time, and all together {sum(divided) / alone:.0%}"
    )


def serve(specs: dict[str, TableSpec], folder: Path, access: Access) -> None:
    with closing(open_server(specs, folder, access.replay, 0, access.weights)) as server:
        while True:
            server.step(0.05)


def publish_and_fetch(access: Access) -> None:
    """Once a second. Relays would have processors of their own, so these yield to the server and the sampler."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    learner, *relays = (Channel(open_link(access)) for _ in range(1 + RELAYS))
    weights = np.random.default_rng(0).bytes(WEIGHTS_MEGABYTES * 10**6)
    while True:
        began = time.monotonic()
        learner.wait(put_weights(learner, WeightsInfo(), weights, lambda reply: None).answered)
        downloads = [Download(relay, 0, lambda info, parts: None) for relay in relays]
        for relay, download in zip(relays, downloads, strict=True):
            relay.wait(lambda download=download: download.done)
        time.sleep(max(0.0, began + 1 - time.monotonic()))


def latency(seconds: float = 8, rounds: int = 3) -> None:
    """SAMPLE's latency, when all is quiet and while three relays fetch 13 MB of weights every second."""
    specs = {"steps": TableSpec(100_000, order="priority")}
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        access = prepare_replay(Path(scratch), specs, 1, LOOPBACK)
        server = processes.Process(target=serve, args=(specs, Path(scratch), access), daemon=True)
        server.start()
        with repertory.connect(Path(scratch, "connection.json")) as replay:
            replay.add("steps", small_steps(100_000, 25))

            def percentile_99() -> float:
                latencies = []
                end = time.monotonic() + seconds
                while (began := time.monotonic()) < end:
                    replay.sample("steps", 256)
                    latencies.append(time.monotonic() - began)
                    time.sleep(0.002)
                return 1e3 * float(np.percentile(latencies, 99))

            replay.sample("steps", 256)
            for _ in range(rounds):
                quiet = percentile_99()
                version = replay.status()["weights_version"]
                publisher = processes.Process(target=publish_and_fetch, args=(access,), daemon=True)
                publisher.start()
                while replay.status()["weights_version"] == version:
                    time.sleep(0.05)
                busy = percentile_99()
                publisher.kill()
                count = replay.status()["weights_version"] - version
                print(f"99th percentile: {quiet:.2f} ms quiet, {busy:.2f} ms over {count} publications", flush=True)
        server.kill()


def pong(run: Path) -> None:
    """Five minutes of `apex-atari` on Pong, in the new folder RUN: its losses, and its replay memory per step."""
    began = time.monotonic()
    training = start_training("apex-atari", run, "--env", "ALE/Pong-v5", "--minutes", "5")
    marks = []  # the table's size and the server's resident memory, once the server has loaded all its code
    for moment in (60, 290):
        time.sleep(began + moment - time.monotonic())
        with repertory.connect(run / "connection.json") as replay:
            server = replay.status()
        marks.append((server["tables"]["steps"]["size"], psutil.Process(server["pid"]).memory_info().rss))
    if training.wait():
        raise SystemExit("the run failed")

    table = ask("status", run)["replay"][0]["tables"]["steps"]
    losses = [row["loss"] for row in metrics(run, "learner")]
    (size, memory), (later_size, later_memory) = marks
    print(
        f"{sum(loss is not None and math.isfinite(loss) for loss in losses)} of {len(losses)} logged losses are finite"
    )
    print(f"{table['bytes'] / table['size']:.0f} B stored per step")
    print(f"{(later_memory - memory) / (later_size - size):.0f} B per step of growth in the server's resident memory")
    print(score_line(run))


if __name__ == "__main__":
    run_one_of(__doc__, limits, shards, latency, pong)
