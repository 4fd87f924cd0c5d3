"""A client behind a TCP forwarder that is slow, goes silent, or loses its server."""

import select
import socket
import threading
import time
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from harness import numbered, wait_for

import repertory
from protocol.transport import link
from protocol.transport.access import Access


class Forwarder:
    """As `ssh -L`: it accepts every caller, and hangs up if its server is away."""

    def __init__(self, folder):
        access = Access.read(folder / "connection.json")
        self.target = ("127.0.0.1", int(access.replay.rpartition(":")[2]))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**15)
        self.connections, self.pause, self.cut_through = 0, 0.0, 0
        self.path = folder / "forwarded.json"
        address = f"tcp://127.0.0.1:{self.listener.getsockname()[1]}"
        self.path.write_bytes(msgspec.json.encode(msgspec.structs.replace(access, replay=address)))
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError), self.listener:
            while True:
                caller = self.listener.accept()[0]
                self.connections += 1
                threading.Thread(target=self.bootstrap_discount, args=[caller, self.connections], daemon=True).start()

    def bootstrap_discount(self, caller, number):
        with suppress(OSError), caller, socket.create_connection(self.target) as server:
            while True:
                for source in select.select([caller, server], [], [])[0]:
                    if not (data := source.recv(2**14)):
                        return
                    if number > self.cut_through:
                        (server if source is caller else caller).sendall(data)
                    time.sleep(self.pause)


@pytest.fixture
def forwarded(serve):
    served = serve()
    forwarder = Forwarder(served.folder)
    yield served, forwarder
    forwarder.listener.shutdown(socket.SHUT_RDWR)


def test_a_client_behind_a_forwarder_outlives_a_restart(forwarded, monkeypatch):
    monkeypatch.setattr(link, "RECONNECT_PAUSE", 0.001)
    served, forwarder = forwarded
    with repertory.connect(forwarder.path) as replay:
        served.stop()
        starter = threading.Thread(target=lambda: wait_for(lambda: forwarder.connections > 60) and served.start())
        starter.start()
        replay.add("t", numbered(0, 3))
        assert replay.status()["tables"]["t"]["size"] == 3
        starter.join()


@pytest.mark.slow
def test_a_frame_that_takes_longer_than_every_timeout_arrives_both_ways(forwarded, monkeypatch):
    monkeypatch.setattr(link, "PING_MILLISECONDS", 100)
    monkeypatch.setattr(link, "SILENT_SECONDS", 1.5)
    _, forwarder = forwarded
    with repertory.connect(forwarder.path, timeout=1.5) as replay:
        forwarder.pause = 0.03  # at least 2 s for a mebibyte
        replay.add("t", {"x": np.ones((1, 140_000))})
        replay.flush()
        assert replay.sample("t", 1, timeout=0).data["x"].sum() == 140_000
    assert forwarder.connections == 1


def test_a_connection_that_goes_silent_is_replaced(forwarded, monkeypatch):
    monkeypatch.setattr(link, "SILENT_SECONDS", 0.3)
    _, forwarder = forwarded
    with repertory.connect(forwarder.path) as replay:
        forwarder.cut_through = forwarder.connections
        replay.add("t", numbered(0, 3))
        assert replay.status()["tables"]["t"]["size"] == 3
