"""The `sweep` selector: shuffled passes without replacement."""

import numpy as np
from harness import numbered

from protocol.messages import Sample, Share
from protocol.transport.channel import Channel
from protocol.transport.client import read_batch


def rest_of_pass(replay, count):
    batches = [replay.sample("t", count)]
    while not batches[-1].sweep_end:
        batches.append(replay.sample("t", count))
    return [batch.data["n"].tolist() for batch in batches]


def flat(batches):
    return [number for batch in batches for number in batch]


def test_each_pass_gives_every_item_once_in_a_new_order(serve):
    with serve(order="sweep").connect() as replay:
        replay.add("t", numbered(0, 25))
        first, second, exact = rest_of_pass(replay, 10), rest_of_pass(replay, 10), rest_of_pass(replay, 5)
        assert [[len(batch) for batch in one] for one in (first, exact)] == [[10, 10, 5], [5] * 5]
        assert sorted(flat(first)) == sorted(flat(second)) == list(range(25))
        assert flat(first) != flat(second) != list(range(25))


def test_a_pass_skips_what_is_evicted_and_leaves_new_items_to_the_next(serve):
    with serve(40, order="sweep").connect() as replay:
        replay.add("t", numbered(0, 20))
        replay.add("t", numbered(20, 40))
        seen = replay.sample("t", 10).data["n"]
        replay.add("t", numbered(40, 60))
        assert sorted(flat(rest_of_pass(replay, 3))) == sorted(set(range(20, 40)) - set(seen))
        assert sorted(flat(rest_of_pass(replay, 7))) == list(range(20, 60))


def test_a_pass_continues_after_a_restart_and_passive_reads_leave_it_alone(serve):
    server = serve(order="sweep")
    with server.connect() as replay:
        replay.add("t", numbered(0, 30))
        seen = replay.sample("t", 10).data["n"].tolist()
        server.restart()
        channel = Channel(server.link())
        assert len(read_batch(channel.call(Sample("t", 50, passive=True))).ids) == 50
        channel.close()
        assert sorted(seen + flat(rest_of_pass(replay, 8))) == list(range(30))
        assert replay.status()["tables"]["t"]["sampled"] == 30


def test_ranks_divide_a_pass_and_all_see_its_end(serve):
    server = serve(order="sweep")
    with server.connect() as replay:
        replay.add("t", numbered(0, 9) | {"bits": np.ones((9, 64), bool)})
    channel = Channel(server.link())
    draws = [Share("g", draw, rank, 2) for draw in range(2) for rank in range(2)]
    batches = [read_batch(channel.call(Sample("t", 4, share=share))) for share in draws]
    channel.close()
    assert sorted(flat(batch.data["n"] for batch in batches)) == list(range(9))
    assert [batch.sweep_end for batch in batches] == [False, False, True, True]
