"""A table in several shards behaves as one table."""

import os
import signal
from collections import Counter

import numpy as np
import pytest
import torch
from harness import numbered
from shards import Shards, serving

import repertory
from protocol.errors import InputError
from protocol.messages import Added, Sample, Sampled, Sequences, Share
from protocol.shards import whole_tables
from protocol.tables import TableSpec, Window
from protocol.transport import wire
from protocol.transport.client import read_batch
from protocol.transport.peers import Peer
from repertory.estimators.targets import importance_weights


@pytest.fixture
def shards(tmp_path):
    opened = []

    def open_(count=4, folder="", **spec):
        opened.append(Shards(tmp_path / folder, TableSpec(**{"capacity": 1000} | spec), count))
        return opened[-1]

    yield open_
    for each in opened:
        each.close()


def weights_of(batch):
    batch.probability = torch.from_numpy(batch.probability)
    return importance_weights(batch, 0.5).numpy()


@pytest.mark.parametrize("chunk_priorities", [(1, 2, 3, 4), (1, 1, 27, 1)], ids=["mild", "90% on one shard"])
def test_frequencies_and_importance_weights_are_those_of_one_table(shards, chunk_priorities):
    priority = np.outer(chunk_priorities, [1, 2, 3]).ravel()
    expected = priority / priority.sum()
    for count in (1, 4):
        table = shards(count, folder=str(count), order="priority")
        for chunk in np.arange(12).reshape(4, 3):
            table.add(chunk, priority[chunk])
        batches = [table.sample(64) for _ in range(300)]
        drawn = np.array([batch.data["n"] for batch in batches])
        for numbers in (drawn, drawn[:, :8]):  # any slice of a batch is as fair as the whole
            counts = np.bincount(numbers.ravel(), minlength=12)
            chi_square = ((counts - numbers.size * expected) ** 2 / (numbers.size * expected)).sum()
            assert chi_square < 31.3  # its 99.9th percentile, with 11 degrees of freedom
        for batch in batches[:20]:
            chance = expected[batch.data["n"]]
            assert batch.table_size == 12
            assert batch.probability == pytest.approx(chance)
            assert weights_of(batch) == pytest.approx(np.sqrt(chance.min() / chance))
    masses = [part.tables["t"].size for part in table.status().shards]
    assert masses == [3, 3, 3, 3]


def test_a_uniform_draw_is_uniform_over_unequal_and_empty_shards(shards):
    table = shards()
    table.add(range(90), channel=table.connect_to(1))
    table.add(range(90, 100), channel=table.connect_to(3))
    batch = table.sample(10_000)
    assert batch.probability == pytest.approx(0.01)
    assert (batch.data["n"] >= 90).mean() == pytest.approx(0.1, abs=0.01)


def test_packed_fields_and_windows_stay_with_their_items(shards):
    table = shards()
    for chunk in np.arange(40).reshape(4, 10):
        image = chunk.astype(np.uint8)[:, None].repeat(2048, 1)
        table.add(chunk, image=image, legal=chunk[:, None] == np.arange(64))
    batch = table.sample(50, windows={"image": Window((0, 1), 2)})
    numbers = batch.data["n"]
    assert len(set(numbers // 10)) == 4
    assert (batch.data["legal"].argmax(1) == numbers).all()
    assert (batch.data["image"][:, 0, 1, 7] == numbers).all()
    assert (batch.data["image"][:, 1, 1, 7] == numbers + batch.mask["image"][:, 1]).all()


def test_an_update_reaches_each_shard_and_a_bad_one_changes_none(shards):
    table = shards(order="priority")
    for number in range(4):
        table.add([number])
    batch = table.sample(100)
    ids = [batch.ids[batch.data["n"] == number][0] for number in range(4)]
    with pytest.raises(InputError, match="priority"):
        table.update(ids, priority=np.array([9, 9, 9, np.nan]))
    assert table.sample(20).probability == pytest.approx(0.25)
    assert table.update([*ids, 7, -1], priority=np.array([0.0, 0, 5, 0, 1, 1])) == 2
    table.add([4])  # to the first shard, with the highest priority that the third has seen
    batch = table.sample(100)
    assert set(batch.data["n"]) == {2, 4} and batch.probability == pytest.approx(0.5)


def test_the_gate_and_the_ratio_count_all_shards(shards):
    def history(table):
        events = []
        for step in range(40):
            events.append(table.add(range(7)).body(Added).credit["t"])
            for _ in range(step % 7):
                try:
                    events.append(table.sample(8).table_size)
                except TimeoutError as error:
                    events.append(str(error))
        return events, table.status().tables["t"].sampled

    spec = {"min_size": 100, "samples_per_insert": 2, "slack": 10}
    events, sampled = history(shards(4, "four", **spec))
    assert (events, sampled) == history(shards(1, "one", **spec))
    assert "it has 98 of 100 items" in str(events) and "held back" in str(events) and sampled > 300


def test_a_parked_sampler_is_served_after_an_insert_into_another_shard(shards):
    table = shards(min_size=2)
    ticket = table.channel.send(Sample("t", 3))
    table.add([1, 2], channel=table.connect_to(2))
    table.step()
    table.channel.wait(ticket.answered)
    assert set(read_batch(ticket.result()).data["n"]) <= {1, 2}


@pytest.mark.parametrize("limit", [{"capacity": 50}, {"max_bytes": 2000}], ids=["items", "bytes"])
def test_the_oldest_chunks_of_the_whole_table_are_evicted_wherever_they_lie(shards, limit):
    one, four = shards(1, "one", **limit), shards(4, "four", **limit)
    random = np.random.default_rng(0)
    for step, chunk in enumerate(np.split(np.arange(400), np.cumsum(random.integers(1, 12, 50)))[:-1]):
        one.add(chunk)
        four.add(chunk, channel=four.connect_to(int(random.integers(4)) if step < 30 else 0))
        four.step()
        assert set(four.sample(1000).data["n"]) == set(one.sample(1000).data["n"])
    assert [part.tables["t"].size > 0 for part in four.status().shards] == [True, False, False, False]


def test_a_batch_is_divided_anew_if_a_shard_has_evicted_its_part(shards):
    table = shards(capacity=10)
    table.add(range(10), channel=table.connect_to(1))
    ticket = table.channel.send(Sample("t", 8))
    table.add(range(10, 20), channel=table.connect_to(2))
    table.channel.wait(ticket.answered)
    assert read_batch(ticket.result()).data["n"].min() >= 10


def test_the_first_chunk_fixes_the_fields_of_every_shard(shards):
    table = shards()
    table.add([1], channel=table.connect_to(3))
    with pytest.raises(InputError, match="'n'"):
        table.add([1.5], channel=table.connect_to(1))
    assert list(table.status().tables["t"].fields) == ["n"]


def test_a_client_that_knows_one_shard_may_add_but_not_sample(shards):
    table = shards(samples_per_insert=1, slack=100)
    table.add(range(10), channel=table.connect_to(2))
    released = table.connect_to(0)
    assert table.add(range(5), channel=released).body(Added).credit == {"t": 100 - 15 + 1}
    with pytest.raises(InputError, match="table 't' is divided among 4 shards"):
        released.call(Sample("t", 1))


def test_status_lists_each_shard_and_their_totals(shards):
    table = shards()
    for size in (1, 2, 3, 4):
        table.add(range(size))
    table.sample(25)
    status = table.status()
    assert [part.env_steps for part in status.shards] == [1, 2, 3, 4] and status.env_steps == 10
    for whole in (status.tables["t"], whole_tables(status.shards)["t"]):
        assert (whole.size, whole.inserted, whole.sampled, whole.capacity) == (10, 10, 25, 1000)


@pytest.mark.parametrize("order", ["priority", "queue"])
def test_ranks_share_the_draw_that_one_learner_would_get(shards, order):
    alone, shared = (shards(3, folder, order=order) for folder in ("alone", "shared"))
    for table in (alone, shared):
        for chunk in np.arange(60).reshape(6, 10):
            table.add(chunk, chunk + 1)
    ranks = [shared.connect() for _ in range(3)]
    for draw in range(8):
        whole = alone.sample(6)
        requests = [Sample("t", 2, 0, share=Share("g", draw, rank, 3)) for rank in range(3)]
        slices = [read_batch(ranks[rank].call(requests[rank])) for rank in np.roll(range(3), draw)]
        assert [len(piece.ids) for piece in slices] == [2, 2, 2]
        assert sorted(np.concatenate([piece.data["n"] for piece in slices])) == sorted(whole.data["n"])
        assert {piece.least_probability for piece in slices} == {whole.probability.min()}


def test_a_queue_gives_each_item_once_and_takes_back_what_was_not_read(shards):
    table = shards(order="queue", capacity=100)
    for chunk in np.arange(100).reshape(10, 10):
        credit = table.add(chunk).body(Added).credit["t"]
    assert credit == 0
    leaver, canceller = table.connect(), table.connect()
    lent = leaver.send(Sample("t", 30))
    leaver.wait(lent.answered)
    unfetched = canceller.send(Sample("t", 30))  # divided, but its client never asks for the other parts
    got = list(table.sample(40).data["n"])
    with pytest.raises(TimeoutError, match="it has 0 of"):
        table.sample(1)
    leaver.close()
    canceller.cancel([unfetched])
    got += [number for _ in range(6) for number in table.sample(10).data["n"]]
    assert sorted(got) == list(range(100))
    assert table.status().tables["t"].credit == 100


def test_a_part_that_is_fetched_at_once_leaves_the_queue_only_once(shards):
    table = shards(order="queue")
    for chunk in np.arange(80).reshape(8, 10):
        table.add(chunk)

    def ask(shard, on_reply, **options):
        header = wire.Header(wire.VERSION, 1, Sample.instruction, shards=4)
        frames = wire.encode(header, Sample("t", 40, 0, **options), {})
        table.servers[shard].handle(Peer(shard, True, on_reply), frames)

    def fetch_parts(frames):  # before the first shard has finished with the request
        for part in wire.decode(frames).body(Sampled).parts:
            ask(part.shard, bool, part=part)
        return True

    ask(0, fetch_parts)
    assert table.status().tables["t"].size == 40
    assert len(set(table.sample(40).data["n"])) == 40


def test_an_insert_on_another_shard_serves_the_oldest_request(shards):
    table = shards(order="queue")
    older = table.channel.send(Sample("t", 3))
    table.add([1, 2, 3], channel=table.connect_to(2))
    newer = table.channel.send(Sample("t", 3))
    table.channel.poll()
    assert older.answered() and not newer.answered()


def test_a_queue_keeps_its_order_within_a_shard(shards):
    table = shards(order="queue")
    for number in range(40):
        table.add([number])
    got = np.concatenate([table.sample(5).data["n"] for _ in range(8)])
    for shard in range(4):
        assert got[got % 4 == shard].tolist() == list(range(shard, 40, 4))


@pytest.mark.parametrize("chunks", [2, 11])
def test_the_ranks_passes_over_sequences_cover_the_table_once(shards, chunks):
    table = shards()
    for chunk in np.arange(3 * chunks).reshape(chunks, 3):
        table.add(chunk)
    for _ in range(2):
        seen = []
        for rank in range(2):
            while True:
                batch = table.sample(6, sequences=Sequences(rank, 2))
                seen += batch.data["n"].tolist()
                if batch.sweep_end:
                    break
        assert sorted(seen) == list(range(3 * chunks))


def test_prefetched_sequences_of_a_queue_come_once(shards):
    table = shards(order="queue")
    for chunk in np.arange(18).reshape(6, 3):
        table.add(chunk, channel=table.connect_to(1 + 2 * (chunk[0] % 2)))
    tickets = [table.channel.send(Sample("t", 3, sequences=Sequences())) for _ in range(6)]
    table.channel.wait(tickets[-1].answered)
    assert sorted(number for ticket in tickets for number in read_batch(ticket.result()).data["n"]) == list(range(18))


def test_a_sweep_stays_on_the_first_shard(shards):
    table = shards(order="sweep")
    for chunk in np.arange(12).reshape(4, 3):
        table.add(chunk)
    batch = table.sample(20)
    assert sorted(batch.data["n"]) == list(range(12)) and batch.sweep_end
    assert [list(part.tables) for part in table.status().shards] == [["t"], [], [], []]


def test_more_shards_keep_everything_and_fewer_are_refused(shards):
    for count in (1, 2, 3):
        table = shards(count, capacity=50)
        for chunk in np.arange(20 * count - 20, 20 * count).reshape(2, 10):
            table.add(chunk)
        table.step()
        assert set(table.sample(2000).data["n"]) == set(range(max(0, 20 * count - 50), 20 * count))
        table.close()
    for count in (1, 2):
        with pytest.raises(InputError, match="Use 3 shards or more"):
            shards(count)
    with pytest.raises(InputError, match="cannot become a sweep"):
        shards(3, order="sweep")


@pytest.mark.slow
def test_each_batch_of_a_stream_draws_from_every_shard_though_batches_share_a_message(tmp_path):
    with serving(tmp_path, 2, t={"capacity": 100}) as connection, repertory.connect(connection) as replay:
        for number in range(4):
            replay.add("t", numbered(number, number + 1))
        assert [shard["tables"]["t"]["size"] for shard in replay.status()["shards"]] == [2, 2]
        stream = replay.stream("t", 100, timeout=10)
        for _ in range(40):
            assert set(next(stream).data["n"]) == {0, 1, 2, 3}


@pytest.mark.slow
def test_killed_shards_lose_and_double_nothing(tmp_path):
    tables = {"t": {"capacity": 10_000}, "q": {"capacity": 10_000, "order": "queue"}}
    with serving(tmp_path, 3, **tables) as connection, repertory.connect(connection) as replay:
        pids = [shard["pid"] for shard in replay.status()["shards"]]
        for number in range(90):
            for table in tables:
                replay.add(table, numbered(10 * number, 10 * number + 10))
            if number % 30 == 15:
                os.kill(pids[number // 30], signal.SIGKILL)
        status = replay.status()
        assert [shard["epoch"] for shard in status["shards"]] == [2, 2, 2]
        assert status["tables"]["t"]["inserted"] == 900
        assert set(replay.sample("t", 20_000).data["n"]) == set(range(900))
        batches = replay.stream("q", 30, timeout=10)
        assert Counter(number for _ in range(30) for number in next(batches).data["n"]) == Counter(range(900))
