"""Sampling whole chunks, up to a budget of rows."""

import numpy as np
import pytest

import repertory
from protocol.messages import Sample, Sampled, Sequences, Share
from protocol.tables import Field

LENGTHS = [3, 7, 1, 12, 5, 5, 2, 9, 4, 6, 8]


def fill(replay, lengths=LENGTHS, first=0):
    for episode, length in enumerate(lengths, first):
        replay.add("t", {"episode": np.full(length, episode), "step": np.arange(length)})
    replay.flush()


def episodes_in(batch):
    """Also asserts that each episode in the batch is whole."""
    assert batch.data["step"].tolist() == [step for length in batch.lengths for step in range(length)]
    assert (batch.rows, batch.sequences) == (len(batch.data["step"]), len(batch.ids))
    return batch.data["episode"][batch.data["step"] == 0].tolist()


def sweep(replay, rows, **part):
    batches = [replay.sample_sequences("t", rows, timeout=5, **part)]
    while not batches[-1].sweep_end:
        batches.append(replay.sample_sequences("t", rows, timeout=5, **part))
    return batches


@pytest.mark.parametrize("order", ["uniform", "priority", "sweep"])
def test_a_pass_gives_each_episode_once_as_many_as_fit_and_at_least_one(serve, order):
    with serve(order=order).connect() as replay:
        fill(replay)
        passes = [sweep(replay, 10) for _ in range(2)]
    orders = [[episode for batch in batches for episode in episodes_in(batch)] for batches in passes]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(len(LENGTHS))) and orders[0] != orders[1]
    for batch, following in zip(passes[0], [*passes[0][1:], None], strict=True):
        assert batch.rows <= 10 or batch.lengths.tolist() == [12]
        assert following is None or batch.rows + following.lengths[0] > 10


@pytest.mark.parametrize("world", [2, 3, 11])
def test_the_ranks_of_a_pass_are_disjoint_and_cover_the_table_at_any_pace(serve, world):
    with serve().connect() as replay:
        fill(replay)
        batches = [batch for rank in range(world) for batch in sweep(replay, 9, rank=rank, world=world)]
    assert sorted(episode for batch in batches for episode in episodes_in(batch)) == list(range(len(LENGTHS)))


def test_a_pass_skips_what_is_evicted_and_leaves_out_what_is_new(serve):
    with serve(capacity=40).connect() as replay:
        fill(replay, [4] * 10)
        first = episodes_in(replay.sample_sequences("t", 8))
        fill(replay, [4] * 3, first=10)
        rest = [episode for batch in sweep(replay, 8) for episode in episodes_in(batch)]
    assert sorted(rest) == sorted(set(range(3, 10)) - set(first))


def test_a_queue_gives_its_oldest_episodes_once(serve):
    with serve(order="queue").connect() as replay:
        fill(replay, LENGTHS[:5])
        assert [episodes_in(replay.sample_sequences("t", 11)) for _ in range(3)] == [[0, 1, 2], [3], [4]]
        assert replay.status()["tables"]["t"]["size"] == 0
        with pytest.raises(TimeoutError):
            replay.sample_sequences("t", 11, timeout=0)


def test_the_rate_limiter_and_an_empty_rank_say_what_they_wait_for(serve):
    with serve(min_size=5, samples_per_insert=1, slack=2).connect() as replay:
        fill(replay, [3])
        with pytest.raises(TimeoutError, match="3 of 5 items"):
            replay.sample_sequences("t", 100, timeout=0)
        fill(replay, [3], first=1)
        with pytest.raises(TimeoutError, match="for each rank: it has 2 of 3"):
            replay.sample_sequences("t", 100, rank=2, world=3, timeout=0)
        assert replay.sample_sequences("t", 100, timeout=0).rows == 6
        with pytest.raises(TimeoutError, match="samples_per_insert"):
            replay.sample_sequences("t", 100, timeout=0)


def test_histories_and_per_chunk_fields_are_read_and_the_reply_has_the_counts(serve):
    with serve(fields={"n": Field("int64"), "tag": Field("int64", per_chunk=True)}, order="queue").connect() as replay:
        for rows in ([1, 2], [3, 4, 5], [6, 7]):
            replay.add("t", {"n": rows, "tag": rows[0]})
        batch = replay.sample_sequences("t", 5, windows={"n": repertory.Window(history=2)})
        body = replay._channel.call(Sample("t", 5, sequences=Sequences())).body(Sampled)
    assert (batch.data["n"].tolist(), batch.data["tag"].tolist()) == ([[1, 1], [1, 2], [3, 3], [3, 4], [4, 5]], [1, 3])
    assert (body.sequences, body.rows) == (1, 2)


def test_a_whole_writer_keeps_an_episode_together_over_a_flush_and_refuses_a_longer_one(serve):
    with serve().connect() as replay:
        writer = replay.writer("t", length=4, whole=True)
        for step in range(4):
            writer.append({"step": step})
            replay.flush()
        with pytest.raises(repertory.InputError, match="longer than this writer's length of 4"):
            writer.append({"step": 4})
        writer.end_episode({"step": 4})
        assert replay.sample_sequences("t", 1).data["step"].tolist() == [0, 1, 2, 3, 4]


def test_a_request_that_makes_no_sense_is_refused(serve):
    with serve().connect() as replay:
        for rows, part in ((0, {}), (5, {"rank": 2, "world": 2}), (5, {"rank": -1}), (5, {"world": 0})):
            with pytest.raises(repertory.InputError):
                replay.sample_sequences("t", rows, **part)
        with pytest.raises(repertory.InputError, match="neither shared nor passive"):
            replay._channel.call(Sample("t", 5, share=Share("g", 0, 0, 2), sequences=Sequences()))
