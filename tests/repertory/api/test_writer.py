"""The step writer, streams and updates of the client that `repertory.connect` returns."""

from copy import deepcopy

import numpy as np
import pytest
from harness import Served, build_algorithm

from actors.chunker import chunker_for
from protocol.tables import Field
from repertory import InputError, Window
from repertory._launch.config import read_settings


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


def served_run(path, preset, changes):
    algorithm = build_algorithm(read_settings(preset, {"env.id": "CartPole-v1"} | changes))
    return algorithm, Served(path, algorithm.tables())


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("ppo", {"algorithm.unroll_length": 4, "algorithm.lstm": 2, "env.history": 2}),
        ("impala-cartpole", {"algorithm.unroll_length": 4}),
        ("r2d2", {"algorithm.chunk_length": 4, "algorithm.burn_in": 2, "replay.samples_per_insert": 0}),
    ],
)
def test_a_table_of_unrolls_gets_from_the_writer_what_an_actor_would_send(tmp_path, preset, changes):
    algorithm, served = served_run(tmp_path, preset, changes)
    ((table, spec),) = algorithm.tables().items()
    chunker, expected, written = chunker_for(algorithm.cut), [], []
    with served.connect() as replay:
        send = replay._client.add
        replay._client.add = lambda name, chunks, steps: (written.append(deepcopy(chunks)), send(name, chunks, steps))
        writer = replay.writer(table)
        for step in range(30):
            row = {name: np.full(field.shape, step + 1, field.dtype) for name, field in spec.fields.items()}
            del row["weights_version"], row["last"]
            (writer.end_episode if step % 7 == 6 else writer.append)(row)
            chunker.append({name: value[None] for name, value in (row | {"last": np.array(step % 7 == 6)}).items()})
            if chunker.full:
                expected.append(algorithm.record(chunker.take())[table])
        replay.flush()
        status = replay.status()
        with pytest.raises(InputError, match="holds unrolls of 4 steps"):
            replay.writer(table, length=5)
        with pytest.raises(InputError, match="each chunk must have"):
            replay.add(table, written[0].rows | {name: value[0] for name, value in written[0].per_chunk.items()})
            replay.flush()
    served.stop()
    assert status["tables"][table]["inserted"] == len(expected) >= 6
    assert status["env_steps"] == sum(step % 7 != 6 for step in range(4 * len(expected)))
    for ours, actors in zip(written, expected, strict=False):
        del ours.per_chunk["weights_version"]
        np.testing.assert_equal((ours.rows, ours.item, ours.per_chunk), (actors.rows, actors.item, actors.per_chunk))


def test_a_runs_table_of_steps_gets_the_context_that_its_learner_reads(tmp_path):
    changes = {"algorithm.n_step": 3, "env.history": 2, "replay.min_size": 1, "replay.samples_per_insert": 0}
    _, served = served_run(tmp_path, "dqn-cartpole", changes)
    steps = [{"observation": np.full(4, n, np.float32), "action": 0, "reward": n, "discount": 1} for n in range(9)]
    with served.connect() as replay:
        writer = replay.writer("steps", length=2)
        for step in steps:
            writer.append(step)
        replay.flush()
        windows = {"observation": Window(offsets=[0, 3], history=2)}
        data = replay.sample("steps", 50, timeout=5, windows=windows).data
        assert data["observation"][..., 0].tolist() == [[[max(0, n - 1), n], [n + 2, n + 3]] for n in data["reward"]]

        rows = {"observation": np.zeros((3, 4), np.float32), "action": np.zeros(3, np.int32), "weights_version": 0}
        rows |= dict.fromkeys(("reward", "discount"), np.ones(3, np.float32))
        with pytest.raises(InputError, match="must end where its episode does"):
            replay.add("steps", rows | {"last": np.zeros(3, bool)})
        replay.add("steps", rows | {"last": np.arange(3) == 2})
        assert replay.status()["tables"]["steps"]["inserted"] == 6 + 2
    served.stop()
