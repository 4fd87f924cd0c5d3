"""The rate limiter, and the uniform, prioritized and queue selectors."""

import numpy as np
import pytest
import torch
from harness import numbered
from hypothesis import given
from hypothesis import strategies as st

from protocol.messages import AddExperience, Sample, Share, Status
from protocol.tables import TableSpec
from protocol.transport.access import Keys
from protocol.transport.channel import Channel
from protocol.transport.link import DirectLink
from repertory import InputError
from repertory.estimators.targets import importance_weights
from replay_server.server import ReplayServer
from replay_server.sum_tree import SumTree


def test_sampling_waits_at_99_of_min_size_100_starts_at_100_and_goes_on_after_a_restart(serve):
    served = serve(min_size=100)
    with served.connect() as replay:
        replay.add("t", numbered(0, 99))
        with pytest.raises(TimeoutError, match="99 of 100"):
            replay.sample("t", 8, timeout=0.05)
        replay.add("t", numbered(99, 100))
        assert len(replay.sample("t", 8, timeout=0).ids) == 8
    served.restart()
    with served.connect() as replay:
        assert replay.sample("t", 8, timeout=0).table_size == 100


def test_a_min_size_as_large_as_the_table_is_reached_although_whole_chunks_are_evicted(serve):
    with serve(100, min_size=100).connect() as replay:
        for start in range(0, 120, 30):
            replay.add("t", numbered(start, start + 30))
        assert set(replay.sample("t", 2000, timeout=0).data["n"]) == set(range(30, 120))


def test_a_parked_sample_is_answered_when_min_size_is_reached(serve):
    served = serve(min_size=3)
    channel = Channel(served.link())
    ticket = channel.send(Sample("t", 2))
    channel.call(Status())
    assert not ticket.answered()
    with served.connect() as replay:
        replay.add("t", numbered(0, 3))
    channel.wait(ticket.answered, 30)
    assert ticket.result().arrays["ids"].shape == (2,)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (TableSpec(10, min_size=11), "above capacity"),
        (TableSpec(10, order="queue", samples_per_insert=1), "no samples_per_insert"),
    ],
)
def test_a_table_that_could_never_open_is_refused(spec, cause):
    with pytest.raises(InputError, match=cause):
        spec.check("t")


@pytest.mark.parametrize("spec", [{"samples_per_insert": 2, "slack": 4}, {"order": "queue", "capacity": 8}])
def test_a_batch_that_could_never_be_served_is_refused(serve, spec):
    with serve(**spec).connect() as replay, pytest.raises(InputError, match="never"):
        replay.sample("t", 9)


def test_priorities_1_to_4_give_their_frequencies_and_weights(serve):
    with serve(order="priority").connect() as replay:
        replay.add("t", numbered(0, 4), priority=[1, 2, 3, 4])
        batch = replay.sample("t", 40_000)
    drawn = batch.data["n"]
    np.testing.assert_allclose(np.bincount(drawn) / 40_000, [0.1, 0.2, 0.3, 0.4], atol=0.01)
    np.testing.assert_allclose(batch.probability, (drawn + 1) / 10)
    batch.probability = torch.from_numpy(batch.probability)
    np.testing.assert_allclose(importance_weights(batch, 1), 1 / (drawn + 1), 1e-6)


def test_the_exponent_applies_and_a_new_item_gets_the_highest_priority(serve):
    with serve(order="priority", priority_exponent=0.5).connect() as replay:
        replay.add("t", numbered(0, 2), priority=[4, 16])
        replay.add("t", numbered(2, 3))
        batch = replay.sample("t", 100)
    np.testing.assert_allclose(batch.probability, np.array([0.2, 0.4, 0.4])[batch.data["n"]])


def test_sampling_works_with_every_priority_at_zero_and_skips_evicted_slots(serve):
    with serve(10, order="priority").connect() as replay:
        for start in range(0, 21, 3):
            replay.add("t", numbered(start, start + 3))
        replay.update("t", replay.sample("t", 500).ids, priority=0)
        batch = replay.sample("t", 500)
    assert set(batch.data["n"]) == set(range(12, 21))
    np.testing.assert_allclose(batch.probability, 1 / 9)


def test_an_update_for_an_evicted_item_is_ignored_and_counted_also_across_a_restart(serve):
    served = serve(2, order="priority")
    with served.connect() as replay:
        replay.add("t", numbered(0, 2))
        evicted = replay.sample("t", 3).ids
        replay.add("t", numbered(2, 4))
        assert replay.update("t", evicted, priority=100) == 3
        served.restart()
        assert replay.update("t", evicted, priority=100) == 3
        assert replay.status()["tables"]["t"]["ignored_updates"] == 6
        assert replay.sample("t", 20).probability.tolist() == [0.5] * 20


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, 1024.0]), min_size=1, max_size=200).filter(any))
def test_the_sum_tree_equals_a_search_of_the_running_sum(weights):
    tree, weights = SumTree(len(weights)), np.array(weights)
    tree.set(np.arange(len(weights)), np.ones(len(weights)))
    order = np.random.default_rng(0).permutation(len(weights))
    tree.set(order, weights[order])
    shares = np.random.default_rng(1).random(100)
    expected = np.searchsorted(np.cumsum(weights), shares * weights.sum(), side="right")
    assert tree.find(shares).tolist() == expected.tolist()
    assert weights[tree.find(np.array([0.0, 1.0]))].all()


def test_a_queue_gives_each_item_once_in_order_and_holds_back_its_writer(serve):
    served = serve(6, order="queue")
    with served.connect() as replay:
        replay.add("t", numbered(0, 4))
        replay.add("t", numbered(4, 8))
        replay.flush()
        with pytest.raises(TimeoutError, match="until some are sampled"):
            replay.add("t", numbered(8, 10), timeout=0.05)
        assert replay.sample("t", 3).data["n"].tolist() == [0, 1, 2]
        served.restart()
        assert replay.sample("t", 3).data["n"].tolist() == [3, 4, 5]
        with pytest.raises(TimeoutError, match="2 of 3"):
            replay.sample("t", 3, timeout=0)


def test_a_sampler_that_has_gone_takes_nothing_from_a_queue(tmp_path):
    server = ReplayServer({"t": TableSpec(9, order="queue")}, tmp_path, "tcp://127.0.0.1:*", Keys.of(tmp_path))
    gone, here = (Channel(DirectLink(server.handle)) for _ in range(2))
    gone.send(Sample("t", 1))
    gone.close()
    here.call(AddExperience("t"), {"row/n": np.arange(2)})
    assert here.call(Sample("t", 2, timeout=0)).arrays["data/n"].tolist() == [0, 1]
    server.close()


def test_the_rate_limiter_holds_back_whichever_side_runs_ahead(serve):
    served = serve(min_size=10, samples_per_insert=2, slack=5)
    with served.connect() as replay:
        replay.add("t", numbered(0, 15))
        replay.flush()
        with pytest.raises(TimeoutError, match="until some are sampled"):
            replay.add("t", numbered(15, 16), timeout=0.05)
        replay.sample("t", 10)
        replay.sample("t", 10)
        served.restart()
        with pytest.raises(TimeoutError, match="samples_per_insert: it has 15 of 16"):
            replay.sample("t", 2, timeout=0.05)
        assert Channel(served.link()).call(Sample("t", 50, passive=True)).arrays["ids"].shape == (50,)
        replay.add("t", numbered(15, 16), timeout=5)
        assert len(replay.sample("t", 2, timeout=0).ids) == 2


def test_ranks_get_the_slices_of_one_draw(serve):
    served = serve(order="queue")
    with served.connect() as replay:
        replay.add("t", numbered(0, 8))
    channel = Channel(served.link())

    def part(draw, rank):
        return channel.call(Sample("t", 2, 0, share=Share("g", draw, rank, 2))).arrays["data/n"].tolist()

    assert [part(0, 1), part(1, 1), part(0, 0), part(1, 0)] == [[1, 3], [5, 7], [0, 2], [4, 6]]


def test_a_byte_budget_evicts_the_oldest_chunks(serve):
    with serve(max_bytes=1000).connect() as replay:  # an item takes 8 + 32 bytes
        for start in range(0, 100, 10):
            replay.add("t", numbered(start, start + 10))
        assert set(replay.sample("t", 1000).data["n"]) == set(range(80, 100))
        assert replay.status()["tables"]["t"]["bytes"] == 800
