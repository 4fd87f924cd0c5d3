"""The throughput of one replay server: with many connections, for inserts of small and large steps, and for weights."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import psutil
import zmq
from serving import served
from steps import pong_steps, small_steps

from protocol.messages import AddExperience, GetWeights, PutWeights, Request
from protocol.tables import Chunks
from protocol.transport import wire
from protocol.transport.access import Access
from protocol.transport.channel import Channel
from protocol.transport.link import SocketLink
from protocol.transport.packing import Column

SECONDS, REPEATS = 2.0, 5


def load(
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


add = AddExperience("steps")
with served(capacity=1_000_000, order="priority") as (folder, server):
    small = Chunks(small_steps(800, 25), np.full(32, 25)).arrays()
    pairs = [[load(folder, server, clients, add, small)[0] for clients in (4, 200)] for _ in range(REPEATS)]
    shares = [many / few for few, many in pairs]
    few, many = map(statistics.median, zip(*pairs, strict=True))
    print(f"4 connections: {few:,.0f} messages/s. 200: {many:,.0f}. Share {statistics.median(shares):.0%}", end=" ")
    print(f"({min(shares):.0%} to {max(shares):.0%})")
    rate, cost = median_of(lambda: load(folder, server, 4, add, small))
    print(f"CartPole-sized, 800 a message: {800 * rate:,.0f} steps/s, {1e6 * cost / 800:.2f} µs of the server each")
    access = Access.read(folder / "control.json")
    channel = Channel(SocketLink(access.replay, access))
    for megabytes in (0.5, 13):
        channel.call(PutWeights(), {"weights": np.zeros(int(megabytes * 1e6), np.uint8)})
        rate, cost = median_of(lambda: load(folder, server, 4, GetWeights(), {}))
        print(f"Weights of {megabytes} MB: {rate:,.0f} a second, {1e3 * cost:.2f} ms of the server each")
with served(capacity=200_000, order="priority") as (folder, server):
    large = Chunks(pong_steps(800), np.full(8, 100)).arrays()
    rate, cost = median_of(lambda: load(folder, server, 4, add, large))
    print(f"Pong, 800 a message: {800 * rate:,.0f} steps/s, {1e6 * cost / 800:.2f} µs of the server each")
