"""Retries, timeouts and keys, over real sockets."""

import gc
import time

import msgspec
import numpy as np
import pytest
import zmq
from harness import numbered

import repertory
from protocol.messages import GetWeights, PutWeights, Sample, ServerStatus, Status, WeightsInfo
from protocol.tables import Chunks
from protocol.transport.access import Access, Keys
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient
from protocol.transport.link import SocketLink
from protocol.transport.listener import Listener


class Lossy:
    """A real link whose connection breaks just as its first reply arrives."""

    def __init__(self, link):
        self.link, self.address, self.send, self.lost = link, link.address, link.send, False

    def receive(self, wait):
        frames = self.link.receive(wait)
        if frames and not self.lost:
            self.lost = True
            raise ConnectionResetError
        return frames


def test_a_retried_add_is_stored_once(serve):
    link = Lossy(serve().link())
    client = ReplayClient(Channel(link))
    client.add("t", Chunks(numbered(0, 5)))
    client.flush()
    assert link.lost
    assert client.channel.call(Status()).body(ServerStatus).tables["t"].inserted == 5


def test_a_late_reply_never_answers_a_newer_request(serve):
    served = serve(order="queue")
    channel = Channel(served.link(), patience=0.2)
    with pytest.raises(TimeoutError, match="no answer"):
        channel.call(Sample("t", 1))
    with served.connect() as replay:
        replay.add("t", numbered(0, 2))
    assert channel.call(Sample("t", 2), parked=30).arrays["data/n"].tolist() == [0, 1]


def test_requests_made_while_the_server_is_away_are_answered_when_it_is_back(serve):
    served = serve(order="queue")
    with served.connect() as replay:
        replay.add("t", numbered(0, 2))
        replay.flush()
        served.stop()
        replay.add("t", numbered(2, 4))
        served.start()
        assert replay.sample("t", 4, timeout=30).data["n"].tolist() == [0, 1, 2, 3]
        assert replay.status()["tables"]["t"]["inserted"] == 4


def test_a_silent_server_is_named(serve):
    served = serve()
    served.stop()
    with pytest.raises(TimeoutError, match=r"no answer from tcp://127\.0\.0\.1"):
        served.connect(timeout=0.3)


@pytest.mark.parametrize("wrong", ["client", "server"])
def test_a_wrong_key_is_named_and_others_are_still_served(serve, tmp_path, wrong):
    served = serve()
    public, secret = (key.decode() for key in zmq.curve_keypair())
    keys = {"public_key": public, "secret_key": secret} if wrong == "client" else {"server_key": public}
    forged = msgspec.structs.replace(Access.read(tmp_path / "connection.json"), **keys)
    (tmp_path / "forged.json").write_bytes(msgspec.json.encode(forged))
    with pytest.raises(PermissionError, match="key"):
        repertory.connect(tmp_path / "forged.json")
    with served.connect() as replay:
        assert replay.status()["tables"]["t"]["size"] == 0


def test_a_key_that_is_refused_before_the_first_request_is_named_too(serve, tmp_path):
    address = serve().link().address
    public, secret = (key.decode() for key in zmq.curve_keypair())
    forged = msgspec.structs.replace(Access.read(tmp_path / "connection.json"), public_key=public, secret_key=secret)
    link = SocketLink(address, forged)
    while link.sockets[0].poll(0, zmq.POLLOUT):
        time.sleep(0.01)
    with pytest.raises(PermissionError, match="key"):
        Channel(link).call(Status())


def test_any_number_of_requests_may_time_out_while_the_server_is_away(serve):
    served = serve()
    channel = Channel(served.link())
    served.stop()
    for _ in range(1500):  # ZeroMQ queues 1,000
        channel.link.send([b"abandoned"])
    served.start()
    assert channel.call(Status()).header.instruction == "OK"


def test_a_client_without_curve_gets_nothing(serve):
    link = serve().link()
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(link.address)
        socket.send(msgspec.msgpack.encode({"version": 1, "id": 1, "instruction": "STATUS"}))
        assert Channel(link).call(Status()).header.instruction == "OK"
        assert not socket.poll(300)


def test_key_files_are_private(serve, tmp_path):
    serve()
    assert {(tmp_path / f"{name}.json").stat().st_mode & 0o777 for name in ("connection", "control", "keys")} == {0o600}


def test_only_the_control_key_replaces_weights_and_versions_rise_across_a_restart(serve):
    served = serve()
    weights = {"weights": np.arange(4, dtype=np.uint8)}
    control, plain = Channel(served.link("control")), Channel(served.link())
    first = control.call(PutWeights(), weights).body(WeightsInfo).version
    with pytest.raises(PermissionError, match=r"control\.json"):
        plain.call(PutWeights(), {"weights": np.zeros(1, np.uint8)})
    assert plain.call(GetWeights()).arrays["weights"].tolist() == [0, 1, 2, 3]
    assert not plain.call(GetWeights(first)).arrays
    served.restart()
    assert control.call(PutWeights(), weights).body(WeightsInfo).version > first


def test_a_listener_that_is_dropped_unclosed_frees_its_port(tmp_path):
    keys = Keys.of(tmp_path)
    listener = Listener("tcp://127.0.0.1:*", keys)
    address, listener.cycle = listener.address, listener
    del listener
    gc.collect()
    Listener(address, keys).close()


def test_clients_that_are_dropped_unclosed_do_not_block_later_ones(serve):
    served = serve()
    for _ in range(40):
        dropped = [Channel(served.link()) for _ in range(10)]
        dropped[0].wait(dropped[0].send(Status()).answered, patience=10)
        dropped.append(dropped)  # so that the collector closes its sockets, in any order
        del dropped
        gc.collect(1)
    gc.collect()
    served.restart()
    with served.connect(timeout=10) as replay:
        assert replay.status()["epoch"] == 2
