"""A queue holds its writers back, gives each item once, and loses none to a sampler that leaves."""

import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest
from harness import Served, exchange, numbered, wait_for
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.messages import AddExperience, Sample, Sequences, ServerStatus, Share, Status
from protocol.tables import TableSpec
from protocol.transport import wire
from protocol.transport.access import Keys
from protocol.transport.channel import Channel
from protocol.transport.link import DirectLink
from replay_server import rate_limiter
from replay_server.server import ReplayServer


def table_status(replay):
    return replay.status()["tables"]["t"]


def drain(served, count):
    with served.connect() as replay:
        return replay.sample("t", count, timeout=30).data["n"].tolist()


@pytest.mark.parametrize("spec", [{"capacity": 100}, {"capacity": 10_000, "max_bytes": 4000}], ids=["items", "bytes"])
@pytest.mark.parametrize("one_client", [True, False])
def test_a_full_queue_holds_back_a_writer_from_its_first_chunk_on(serve, spec, one_client):
    served = serve(order="queue", **spec)  # an item takes 8 + 32 bytes
    with served.connect() as replay:
        replay.add("t", numbered(0, 100))
        if not one_client:
            replay.flush()
        with served.connect() as other, pytest.raises(TimeoutError, match="until some are sampled"):
            (replay if one_client else other).add("t", numbered(100, 200), timeout=0.05)
        assert (table_status(replay)["size"], table_status(replay)["dropped"]) == (100, 0)


def test_a_queue_past_max_bytes_still_asks_for_its_min_size_and_for_a_waiting_batch(serve):
    with serve(order="queue", min_size=15, max_bytes=400).connect() as replay:
        for start in (0, 10):
            replay.add("t", numbered(start, start + 10), timeout=5)
        with pytest.raises(TimeoutError, match="20 of 30"):
            replay.sample("t", 30, timeout=0)
        replay.add("t", numbered(20, 30), timeout=5)
        assert replay.sample("t", 30, timeout=5).data["n"].tolist() == list(range(30))
        assert table_status(replay)["credit"] == 10


def test_a_writer_that_ignores_its_credit_is_refused_in_the_end_and_no_item_is_lost(serve, monkeypatch):
    monkeypatch.setattr(rate_limiter, "QUEUE_SPARE_BYTES", 8000)
    served = serve(10, order="queue")
    channel = Channel(served.link())
    with pytest.raises(TimeoutError, match="holds 220 unread items"):
        for start in range(0, 1000, 10):
            channel.call(AddExperience("t"), {"row/n": np.arange(start, start + 10)})
    assert [n for _ in range(22) for n in drain(served, 10)] == list(range(220))


def test_a_closed_stream_gives_back_what_it_had_prefetched_and_what_it_was_waiting_for(serve):
    served = serve(order="queue")
    with served.connect() as replay:
        replay.add("t", numbered(0, 6))
        batches = replay.stream("t", 2, prefetch=8)
        assert next(batches).data["n"].tolist() == [0, 1]
        batches.close()
        replay.add("t", numbered(6, 20))
        replay.flush()
        assert drain(served, 18) == list(range(2, 20))
        assert (table_status(replay)["sampled"], table_status(replay)["bytes"]) == (20, 0)


def test_a_stream_gives_each_item_once_across_a_restart(serve):
    served = serve(order="queue")
    with served.connect() as replay:
        replay.add("t", numbered(0, 8))
        batches = replay.stream("t", 2, prefetch=3, timeout=30)
        seen = next(batches).data["n"].tolist()
        replay.flush()
        served.restart()
        replay.status()
        seen += [n for _ in range(3) for n in next(batches).data["n"]]
    assert seen == list(range(8))


def test_an_interrupted_sample_takes_nothing(serve):
    served = serve(order="queue")
    with served.connect() as replay:
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGALRM]).start()
            replay.sample("t", 2)
        signal.signal(signal.SIGALRM, before)
        replay.add("t", numbered(0, 2))
        assert replay.sample("t", 2, timeout=5).data["n"].tolist() == [0, 1]


def test_a_killed_client_gives_back_the_batches_that_it_had_not_read(serve, tmp_path):
    served = serve(order="queue")
    program = (
        "import sys; from pathlib import Path; from protocol.transport.access import Access;"
        "from protocol.transport.link import SocketLink;"
        "from protocol.transport.channel import Channel; from protocol.messages import Sample;"
        "access = Access.read(Path(sys.argv[1])); channel = Channel(SocketLink(access.replay, access));"
        "[channel.send(Sample('t', 2)) for _ in range(5)]; sys.stdin.read()"
    )
    with served.connect() as replay:
        replay.add("t", numbered(0, 6))
        with subprocess.Popen(
            [sys.executable, "-c", program, tmp_path / "connection.json"], stdin=subprocess.PIPE
        ) as child:
            wait_for(lambda: table_status(replay)["sampled"] == 6)
            child.kill()
    assert drain(served, 6) == list(range(6))


def test_a_client_takes_its_items_only_by_settling_their_loan(serve):
    served = serve(order="queue")
    with served.connect() as replay:
        replay.add("t", numbered(0, 4))
    link = served.link()
    kept, unsettled = (
        exchange(link, wire.encode(wire.Header(1, number, "SAMPLE"), {"table": "t", "count": 2}, {}))
        for number in (1, 2)
    )
    exchange(link, wire.encode(wire.Header(1, 3, "SETTLE"), {"keep": [1]}, {}))
    link.close()
    served.restart()
    assert kept.header.lent
    assert (kept.arrays["data/n"].tolist(), unsettled.arrays["data/n"].tolist()) == ([0, 1], [2, 3])
    assert drain(served, 2) == [2, 3]


def test_a_sampler_that_never_settles_a_loan_cannot_hold_later_items_in_memory(serve, monkeypatch):
    monkeypatch.setattr(rate_limiter, "QUEUE_SPARE_BYTES", 1000)
    served = serve(10, order="queue")
    idle = Channel(served.link())
    with served.connect() as replay:
        replay.add("t", numbered(0, 10))
        idle.wait(idle.send(Sample("t", 10)).answered, 30)
        for start in range(10, 100, 10):
            replay.add("t", numbered(start, start + 10))
            replay.sample("t", 10)
        assert (table_status(replay)["bytes"], table_status(replay)["dropped"]) == (0, 0)
        idle.close()
        wait_for(lambda: table_status(replay)["dropped"] == 10)


def test_unread_items_outlive_a_crash_and_a_smaller_capacity(serve, tmp_path_factory):
    served = serve(order="queue")
    with served.connect() as replay:
        replay.add("t", numbered(0, 100))
    copy = shutil.copytree(served.folder, tmp_path_factory.mktemp("crashed") / "copy")
    crashed = Served(copy, {"t": TableSpec(5, order="queue", max_bytes=100)})
    with crashed.connect() as replay:
        assert [n for _ in range(20) for n in replay.sample("t", 5, timeout=0).data["n"]] == list(range(100))
    crashed.stop()


class Model:
    """A server with three samplers, and a record of what was added and read. Each move takes a sampler and a count."""

    def __init__(self, folder, spec):
        self.folder = folder
        self.added = 0
        self.read = []
        self.draws = 0
        self.open(spec)

    def open(self, spec):
        self.server = ReplayServer({"t": spec}, self.folder, "tcp://127.0.0.1:*", Keys.of(self.folder))
        self.writer, *self.samplers = (Channel(DirectLink(self.server.handle)) for _ in range(4))
        self.tickets = [[], [], []]

    def add(self, who, count):
        for _ in range(21 if who == 0 else 1):  # ignoring the credit, so that the queue overflows at times
            self.writer.call(AddExperience("t"), {"row/n": np.arange(self.added, self.added + count)})
            self.added += count

    def ask(self, who, count, **options):
        self.tickets[who].append(self.samplers[who].send(Sample("t", count, **options)))

    def ask_briefly(self, who, count):
        self.ask(who, count, timeout=0)

    def ask_sequences(self, who, count):
        self.ask(who, count, sequences=Sequences())

    def ask_share(self, who, count):
        self.draws += count % 2
        self.ask(who, 2, share=Share("g", self.draws, who % 2, 2))

    def take(self, who, count):
        self.samplers[who].poll()
        for ticket in [ticket for ticket in self.tickets[who] if ticket.answered()][:count]:
            self.tickets[who].remove(ticket)
            if ticket.reply.header.instruction == "OK":
                arrays = ticket.result().arrays
                self.read.append((arrays["data/n"].tolist(), "lengths" in arrays))

    def cancel(self, who, count):
        self.samplers[who].cancel(self.tickets[who][-count:])
        del self.tickets[who][-count:]

    def leave(self, who, count):
        self.samplers[who].close()
        self.samplers[who], self.tickets[who] = Channel(DirectLink(self.server.handle)), []

    def restart(self, who, count):
        self.server.close()
        self.open(TableSpec(4 + count, order="queue", max_bytes=200 * who))

    def status(self):
        return self.writer.call(Status()).body(ServerStatus).tables["t"]


MOVES = ["add", "ask", "ask", "ask_briefly", "ask_sequences", "ask_share", "take", "take", "cancel", "leave", "restart"]


@settings(max_examples=60)
@given(
    st.sampled_from([0, 200]),
    st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 2), st.integers(1, 4)), min_size=8, max_size=30),
)
def test_an_item_leaves_a_queue_only_by_being_read_and_is_read_once(tmp_path_factory, max_bytes, moves):
    model = Model(tmp_path_factory.mktemp("queue"), TableSpec(4, order="queue", max_bytes=max_bytes))
    for move, who, count in [("add", 1, 4), *moves]:
        getattr(model, move)(who, count)
    for who in range(3):
        model.leave(who, 0)
    while model.status().size:
        model.ask(0, 1)
        model.take(0, 1)
    status = model.status()
    model.server.close()
    assert {n for batch, _ in model.read for n in batch} == set(range(model.added))
    # A sequence is a whole chunk, so it also shows rows whose items were read before.
    assert set(Counter(n for batch, whole in model.read if not whole for n in batch).values()) <= {1}
    assert (status.dropped, status.bytes) == (0, 0)
    if "restart" not in [move for move, _, _ in moves]:
        assert status.sampled == model.added
