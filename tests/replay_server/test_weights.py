"""Weights travel in parts, and through a relay cross to its host once."""

import threading
from contextlib import ExitStack, closing

import numpy as np
import pytest
from msgspec.structs import replace

from deploy.shards import open_server, prepare_replay
from protocol.messages import WeightsInfo
from protocol.tables import TableSpec
from protocol.transport import wire
from protocol.transport.access import LOOPBACK
from protocol.transport.channel import Channel
from protocol.transport.routing import open_link
from protocol.transport.weights import Download, put_weights
from replay_server.weights import Relay


class Head(ExitStack):
    """A server with an address for weights. Each role steps in a thread."""

    def __init__(self, folder):
        super().__init__()
        specs = {"t": TableSpec(10)}
        self.access = prepare_replay(folder, specs, 1, LOOPBACK)
        self.run(open_server(specs, folder, self.access.replay, 0, self.access.weights))
        self.learner = self.connect()

    def run(self, role):
        stopping = threading.Event()

        def loop():
            with closing(role):
                while not stopping.is_set():
                    role.step(0.005)

        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(stopping.set)

    def connect(self, access=None, **options):
        return self.enter_context(closing(Channel(open_link(access or self.access, **options))))

    def publish(self, data):
        ticket = put_weights(self.learner, WeightsInfo(), data, lambda reply: None)
        self.learner.wait(ticket.answered)
        return ticket.result().body(WeightsInfo).version


def fetch(channel, newer_than=0):
    received = []
    download = Download(channel, newer_than, lambda info, parts: received.append((info.version, b"".join(parts))))
    channel.wait(lambda: download.done)
    return received


@pytest.fixture
def head(tmp_path, monkeypatch):
    monkeypatch.setattr("protocol.transport.weights.PART_BYTES", 300_000)
    with Head(tmp_path) as head:
        yield head


def test_weights_larger_than_a_message_arrive_whole(head, monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 1_000_000)
    data = np.random.default_rng(0).bytes(2_500_001)
    version = head.publish(data)
    assert fetch(head.connect()) == [(version, data)]
    assert fetch(head.connect(), version) == []


def test_a_client_that_knows_only_the_replay_address_gets_the_weights_there(head):
    data = np.random.default_rng(0).bytes(700_000)
    version = head.publish(data)
    assert fetch(head.connect(replace(head.access, weights=""))) == [(version, data)]


def test_a_relay_fetches_each_publication_once_for_all_its_actors(head):
    fetched = []

    class Counting(Relay):
        def _on_weights(self, info, parts):
            fetched.append(info.version)
            super()._on_weights(info, parts)

    head.run(Counting(head.access, "host"))
    actors = [head.connect(relay="host") for _ in range(3)]
    versions = [0]
    for seed in range(2):
        data = np.random.default_rng(seed).bytes(700_000)
        versions.append(head.publish(data))
        assert [fetch(actor, versions[-2]) for actor in actors] == [[(versions[-1], data)]] * 3
    assert fetched == versions[1:]
