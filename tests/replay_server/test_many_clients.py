"""A server stays within its memory, time and file limits, however many clients it has and however slow they are."""

import errno
import os
import resource
import subprocess
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
import zmq
from harness import numbered, wait_for

import repertory
from protocol.messages import GetWeights, PutWeights, Sample, Status
from protocol.transport import peers, wire
from protocol.transport.access import Access
from protocol.transport.channel import Channel
from protocol.transport.link import DirectLink
from replay_server.table import Table


def dealer(context, folder):
    """A bare client that takes in one reply at a time, as a frozen process would."""
    access, socket = Access.read(folder / "connection.json"), context.socket(zmq.DEALER)
    socket.linger, socket.rcvhwm, socket.rcvtimeo = 0, 1, 60_000
    socket.curve_serverkey = access.server_key.encode()
    socket.curve_publickey, socket.curve_secretkey = access.public_key.encode(), access.secret_key.encode()
    socket.connect(access.replay)
    return socket


def send(socket, number, request):
    socket.send_multipart(wire.encode(wire.Header(1, number, request.instruction), request, {}))


@pytest.fixture
def context():
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 2000)
    yield context
    context.destroy(0)


@pytest.mark.parametrize("request_", [Sample("t", 4), GetWeights()], ids=["sample", "weights"])
def test_a_client_that_reads_nothing_gets_few_replies_until_it_does(serve, context, monkeypatch, request_):
    monkeypatch.setattr(peers, "MAX_UNSENT_BYTES", 2**20)
    served, answered, encode = serve(), [], wire.encode
    with served.connect() as replay:
        replay.add("t", {"x": np.zeros((1, 2**17))})
    Channel(served.link("control")).call(PutWeights(), {"weights": np.zeros(2**22, np.uint8)})
    monkeypatch.setattr(wire, "encode", lambda *parts: (parts[2] and answered.append(1)) or encode(*parts))
    with dealer(context, served.folder) as frozen, served.connect() as replay:
        for number in range(20):  # 4 MiB each
            send(frozen, number, request_)
        frozen.poll(60_000)
        for _ in range(50):
            replay.status()
        assert len(answered) < 12
        assert [wire.decode(frozen.recv_multipart()).header.id for _ in range(20)] == list(range(20))


def test_a_new_request_does_not_overtake_one_that_waited_for_its_client(serve, monkeypatch):
    served = serve()
    served.stopping.set()
    served.thread.join()
    channel = Channel(DirectLink(served.server.handle))
    answered = []
    for name, backlogged in (("older", True), ("newer", False)):
        monkeypatch.setattr(peers.Peer, "backlogged", lambda _, backlogged=backlogged: backlogged)
        channel.send(Status(), on_reply=lambda _, name=name: answered.append(name))
    served.server.step(0.0)
    channel.poll()
    assert answered == ["older", "newer"]


def test_parked_requests_cost_one_check_and_go_with_their_clients(serve, monkeypatch):
    served, checks, wait_reason = serve(min_size=100), [], Table.wait_reason
    channels = [Channel(served.link()) for _ in range(10)]
    for channel in channels:
        for _ in range(30):
            channel.send(Sample("t", 8))
        channel.call(Status())
    monkeypatch.setattr(Table, "wait_reason", lambda *parts: checks.append(1) or wait_reason(*parts))
    served.stopping.set()
    served.thread.join()
    checks.clear()
    served.server.step(0.0)
    assert len(checks) == 1
    for channel in channels:
        channel.close()
    wait_for(lambda: checks.clear() or (served.server.step(0.01) and not checks))


@pytest.mark.slow
def test_a_thousand_clients_are_served_under_a_soft_limit_of_1024_files(spawn, context, tmp_path):
    (tmp_path / "tables.toml").write_text("[tables.t]\ncapacity = 100\n")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < 4096:
        pytest.skip("this process needs two files for each client")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        server = spawn("serve", tmp_path / "tables.toml", "--dir", tmp_path, stdout=subprocess.PIPE)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
    assert server.stdout.readline().startswith(b"Serving")
    with ExitStack() as stack:
        sockets = [stack.enter_context(dealer(context, tmp_path)) for _ in range(1040)]
        for socket in sockets:
            send(socket, 1, Status(brief=True))
        assert all(wire.decode(socket.recv_multipart()).header.instruction == "OK" for socket in sockets)
        with repertory.connect(tmp_path / "connection.json") as replay:
            replay.add("t", numbered(0, 10))
        assert psutil.Process(server.pid).num_fds() > 1040


def test_a_server_that_is_out_of_files_carries_on_and_saves_later(serve, monkeypatch, caplog):
    served = serve(10)
    chunk = {"x": np.zeros((10, 1000))}  # a segment's worth

    def no_files(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    with served.connect() as replay:
        replay.add("t", chunk)
        replay.flush()
        with monkeypatch.context() as patch:
            patch.setattr("replay_server.journal.sync", no_files)
            replay.add("t", chunk)
            wait_for(lambda: "clients hold every file descriptor" in caplog.text)
            patch.setattr(os, "open", no_files)
            replay.add("t", chunk)
            replay.flush()
        served.restart()
        assert replay.status()["tables"]["t"]["inserted"] == 30
