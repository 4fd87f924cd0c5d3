"""The client of `repertory.connect` under forks, threads and a dead server, and against a run's table."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import Served, numbered, small_algorithm, wait_for

from repertory import InputError, Window


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_uses_the_client_its_stream_and_its_writer_and_repeats_nothing(serve):
    with serve(order="queue").connect() as replay:
        replay.add("t", numbered(0, 4))
        batches, writer = replay.stream("t", 1, prefetch=1, timeout=30), replay.writer("t")
        assert next(batches).data["n"].tolist() == [0]
        writer.append({"n": 200})

        def work():
            assert [*next(batches).data["n"], *replay.sample("t", 1, timeout=30).data["n"]] == [1, 2]
            writer.append({"n": 100})
            replay.close()

        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        child.start()
        child.join(30)
        child.kill()
        assert child.exitcode == 0
        replay.flush()
        assert [next(batches).data["n"][0] for _ in range(3)] == [3, 100, 200]
        assert replay.status()["tables"]["t"]["inserted"] == 6


def test_threads_may_take_turns_and_a_second_at_once_is_told_why_not(serve):
    served = serve()
    with served.connect() as replay, served.connect() as other, ThreadPoolExecutor(1) as pool:
        writer, waiting, poll = replay.writer("t"), threading.Event(), replay._channel.poll
        replay._channel.poll = lambda *wait: waiting.set() or poll(*wait)
        sampled = pool.submit(replay.sample, "t", 1, timeout=30)
        wait_for(waiting.is_set)
        for use in (replay.status, replay.flush, lambda: writer.append({"n": 0})):
            with pytest.raises(RuntimeError, match="Give each thread its own"):
                use()
        other.add("t", numbered(7, 8))
        assert sampled.result().data["n"].tolist() == replay.sample("t", 1).data["n"].tolist() == [7]


@pytest.mark.slow
@pytest.mark.parametrize("read", [lambda replay: replay.sample("t", 1), lambda replay: next(replay.stream("t", 1))])
def test_a_read_without_a_timeout_waits_for_a_live_server_and_notices_a_dead_one(serve, read):
    served = serve()
    replay = served.connect(timeout=1)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read, replay)
        with pytest.raises(TimeoutError) as waited:
            reading.result(1.5)
        assert "no answer" not in str(waited.value)
        served.stop()
        try:
            assert "Is the server running?" in str(reading.exception(30))
        finally:
            served.start()  # so that a read which has not noticed ends
            with served.connect() as other:
                other.add("t", numbered(0, 1))


def test_flush_raises_a_refused_result(serve):
    with serve().connect() as replay:
        replay.add_result(float("nan"), 1)
        with pytest.raises(InputError, match="return"):
            replay.flush()


def test_a_writer_fills_a_runs_table_as_its_actors_do(tmp_path):
    served = Served(tmp_path, small_algorithm({"replay.min_size": 1, "replay.samples_per_insert": 0}).tables())
    with served.connect() as replay:
        writer = replay.writer("steps", length=2, after=3)
        for n in range(3):
            step = {"observation": np.full(4, n, np.float32), "action": 0, "reward": 1.0, "discount": 1.0}
            writer.append(step | ({"weights_version": 9} if n == 2 else {}))
        with pytest.raises(InputError, match="final observation"):
            writer.end_episode()
        writer.end_episode({"observation": np.full(4, 3, np.float32)})
        data = replay.sample("steps", 100, timeout=5, windows={"last": Window(offsets=[0, 1])}).data
    served.stop()
    rows = zip(data["observation"][:, 0], *data["last"].T, data["weights_version"], strict=True)
    assert set(rows) == {(0, False, False, 0), (1, False, False, 0), (2, False, True, 9)}
