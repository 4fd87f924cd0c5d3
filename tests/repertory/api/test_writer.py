"""The step writer, streams and updates of the client that `repertory.connect` returns."""

import numpy as np
import pytest

from protocol.tables import Field
from repertory import InputError, Window


@pytest.mark.parametrize("length", [1, 3, 100])
def test_windows_over_written_steps_ignore_where_the_chunks_were_cut(serve, length):
    with serve(order="queue").connect() as replay:
        writer, observation, expected = replay.writer("t", length=length, before=2, after=2), np.zeros(1), []
        for first, steps in ((100, 1), (200, 7), (300, 2)):
            for step in range(steps):
                observation[:] = first + step  # one array, reused
                writer.append({"obs": observation, "reward": 1.0})
                ends = (step, min(step + 2, steps))
                expected.append([[first + max(0, end - back) for back in (2, 1, 0)] for end in ends])
                if step == 4:
                    replay.flush()
            writer.end_episode({"obs": observation + 1})
        windows = {"obs": Window(offsets=[0, 2], history=3), "reward": Window(offsets=range(3))}
        batch = replay.sample("t", 10, timeout=5, windows=windows)
        assert replay.status()["tables"]["t"]["size"] == 0
    assert batch.data["obs"][..., 0].tolist() == expected
    assert (batch.data["reward"][0].tolist(), batch.mask["reward"][0].tolist()) == (
        [1, 0, 0],
        [True, True, False],
    )


def test_closing_sends_the_written_steps_with_their_priorities(serve):
    served = serve(order="priority")
    with served.connect() as replay:
        writer = replay.writer("t", length=3)
        for n in range(1, 5):
            writer.append({"n": n}, priority=n)
    with served.connect() as replay:
        batch = replay.sample("t", 100, timeout=0)
    np.testing.assert_allclose(batch.probability, batch.data["n"] / 10)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"x": np.zeros(1, np.float32), "a": 1}, "'x' has shape"),
        ({"x": np.zeros(2), "a": 1}, "'x' has dtype float64"),
        ({"x": np.zeros(2, np.float32), "a": 0.5}, "'a' has dtype float64"),
        ({"x": np.zeros(2, np.float32), "a": 300}, "'a' has dtype int64"),
        ({"x": np.zeros(2, np.float32)}, "'a' is missing"),
        ({"x": np.zeros(2, np.float32), "aa": 1}, "unknown field 'aa'"),
    ],
)
def test_a_bad_step_is_refused_at_once_and_the_others_are_kept(serve, step, cause):
    with serve(order="queue", fields={"x": Field("float32", (2,)), "a": Field("uint8")}).connect() as replay:
        writer = replay.writer("t")
        writer.append({"x": np.ones(2, np.float32), "a": 1})
        with pytest.raises(InputError, match=cause):
            writer.append(step)
        writer.append({"x": np.ones(2, np.float32), "a": 2})
        replay.flush()
        assert replay.sample("t", 2, timeout=0).data["a"].tolist() == [1, 2]


def test_an_earlier_refusal_raised_by_a_send_loses_no_step(serve):
    with serve(order="queue", fields={"n": Field("int64")}).connect() as replay:
        writer = replay.writer("t", length=2)
        replay.add("t", {"n": np.zeros(1)})
        replay._channel.wait(lambda: not replay._client.unacknowledged)
        writer.append({"n": 0})
        with pytest.raises(InputError, match="dtype float64"):
            writer.append({"n": 1})
        for n in range(2, 6):
            writer.append({"n": n})
        assert replay.sample("t", 6, timeout=5).data["n"].tolist() == list(range(6))


def test_a_per_chunk_field_is_added_once_and_read_with_each_item(serve):
    with serve(order="queue", fields={"n": Field("int64"), "of": Field("int64", per_chunk=True)}).connect() as replay:
        replay.add("t", {"n": [1, 2], "of": 7})
        replay.add("t", {"n": [3], "of": 8})
        assert replay.sample("t", 3, timeout=5).data["of"].tolist() == [7, 7, 8]


def test_a_stream_gives_each_queue_item_once_in_order_and_says_what_it_waits_for(serve):
    with serve(order="queue").connect() as replay:
        replay.add("t", {"n": np.arange(50)})
        batches = replay.stream("t", 10, prefetch=3, timeout=0.2)
        assert np.concatenate([next(batches).data["n"] for _ in range(5)]).tolist() == list(range(50))
        with pytest.raises(TimeoutError, match="0 of"):
            next(batches)
        with pytest.raises(InputError, match="prefetch must be from 1 to 16"):
            replay.stream("t", 10, prefetch=17)


def test_an_update_that_is_not_waited_for_takes_effect_or_is_raised_by_flush(serve):
    with serve(order="priority").connect() as replay:
        replay.add("t", {"n": np.arange(2)}, priority=[1, 0])
        first = replay.sample("t", 1).ids[0]
        replay.send_update("t", [first, first + 1], [0, 1])
        assert replay.sample("t", 20).data["n"].tolist() == [1] * 20
        replay.send_update("t", [first], -1)
        with pytest.raises(InputError, match="not negative"):
            replay.flush()


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint8", 256), ("uint8", -1), ("int8", 128), ("int32", 0.5), ("bool", 2)]
)
def test_a_number_that_its_field_cannot_hold_is_refused(serve, dtype, value):
    with serve(fields={"n": Field(dtype)}).connect() as replay, pytest.raises(InputError, match="the table stores"):
        replay.writer("t").append({"n": value})
