"""Settings near a size limit either work, or are refused at launch with the name of the setting to change."""

import gymnasium
import numpy as np
import pytest
from faulty import TASKS
from gymnasium.spaces import Discrete
from harness import SMALL_IMPALA, Stage, train_small, turns
from hypothesis import given
from hypothesis import strategies as st

import repertory
from actors.actor import Actor
from actors.chunker import divided
from learner.loop import Learner
from protocol.errors import InputError
from protocol.tables import Chunks
from protocol.transport import wire
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

FRAMES = {"env.id": "games:Noise-v0", "env.kwargs.shape": [256, 256], "replay.max_bytes": 2**29}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (FRAMES | {"algorithm.chunk_length": 5000}, r"one chunk .* Lower algorithm.chunk_length \(5,000\)"),
        (FRAMES | {"learner.batch_size": 4096}, r"a batch .* Lower learner.batch_size \(4,096\)"),
    ],
)
def test_what_fits_no_message_is_refused_by_its_setting(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        train_small(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


def test_a_block_above_the_limit_goes_in_several_messages(stage, monkeypatch):
    staged = stage({"env.id": "games:Noise-v0", "actors.environments": 40, "algorithm.convolutions": [[1, 8, 8]]})
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 400_000)
    monkeypatch.setattr("actors.chunker.BLOCK_BYTES", 200_000, raising=False)
    staged.publish(staged.experiment.networks())
    turns(20, Actor(staged.experiment, staged.role_context()))
    status = staged.status()
    assert status.tables["steps"].inserted == status.env_steps > 300  # of 2,304 bytes each


@given(st.lists(st.integers(1, 6), min_size=1, max_size=12), st.integers(1, 20))
def test_a_divided_block_keeps_its_chunks_whole_and_in_order(lengths, most_items):
    rows = np.arange(sum(lengths))
    parts = list(divided(Chunks({"n": rows}, np.array(lengths), np.ones(len(rows), bool)), most_items))
    assert np.concatenate([part.rows["n"] for part in parts]).tolist() == rows.tolist()
    assert np.concatenate([part.lengths for part in parts]).tolist() == lengths
    assert all(part.lengths.sum() == part.items for part in parts)
    assert all(part.items <= most_items or len(part.lengths) == 1 for part in parts)


def test_a_block_that_becomes_one_chunk_may_exceed_the_capacity(tmp_path):
    settings = {"env.id": "Pendulum-v1", "env.kwargs": {}, "algorithm.name": "magic", "actors.environments": 32}
    settings |= {"replay.capacity": 50, "replay.min_size": 20, "evaluation.episodes": 0, "stop.updates": 2}
    (tmp_path / "run.toml").write_text("seed = 0")
    run = repertory.train(tmp_path / "run.toml", out=tmp_path / "run", settings=settings, serial=True)
    assert run.status()["updates"] == 2


@pytest.fixture
def never_waits(monkeypatch):
    """Fail instead of hanging: with all roles in one thread, a channel that waits for room would wait for ever."""

    def wait(channel, done, patience=None, probe=False):
        channel.poll()
        assert done(), "the channel is full of requests that the server has parked"

    monkeypatch.setattr("protocol.transport.channel.Channel.wait", wait)


@pytest.mark.slow
def test_the_most_tasks_that_a_run_may_list_train(tmp_path, never_waits):
    settings = SMALL_IMPALA | {"actors.environments": 1, "learner.batch_size": 1, "stop.updates": 2}
    run = repertory.train("impala-cartpole", env=TASKS, out=tmp_path, settings=settings, serial=True)
    assert run.status()["updates"] == 2


@pytest.mark.slow
def test_many_tasks_are_all_reanalysed(tmp_path, never_waits):
    search = {"width": 2, "simulations": 1, "td_steps": 1, "unroll_steps": 1, "chunk_length": 2, "reanalyse": 0.01}
    settings = {"env.id": TASKS[:65], "algorithm": search, "actors.environments": 1, "learner.batch_size": 2}
    staged = Stage(tmp_path, build_experiment(read_settings("muzero-cartpole", settings | {"replay.min_size": 2})))
    learner, actor = Learner(staged.experiment, staged.role_context()), Actor(staged.experiment, staged.role_context())
    for _ in range(100):
        if all(runner.reanalyser._request for runner in actor._runners):
            break
        turns(1, learner, actor)
    assert all(runner.reanalyser._request for runner in actor._runners)
    staged.server.close()


@pytest.mark.parametrize(
    ("observations", "actions", "hidden", "cause"),
    [
        (10**12, 2, [4], "flattens to 1,000,000,000,000 values, and the limit is 16,777,216"),
        (2, 10**12, [4], "has 1,000,000,000,000 actions, and the limit is 16,777,216"),
        (2, 2, [4096, 4096], r"at least 26\d.\d MB of memory, and 160.0 MB is free: enough for 10,000,000 parameters"),
        (10**6, 2, [65_536], "enough for 10,000,000 parameters"),
        (10**6, 2, [1], "a batch of 64 rows .* 1,000,000 inputs .* would need 256.0 MB"),
    ],
)
def test_what_is_too_large_for_memory_is_refused_with_the_limit(
    tmp_path, monkeypatch, observations, actions, hidden, cause
):
    class Wide(gymnasium.Env):
        observation_space, action_space = Discrete(observations), Discrete(actions)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 0.0, False, False, {}

    monkeypatch.setattr("repertory._launch.memory.free_memory", lambda: 160_000_000)
    with pytest.raises(InputError, match=cause):
        train_small(tmp_path / "run", {"algorithm.hidden": hidden, "learner.batch_size": 64}, env=Wide)
    assert not (tmp_path / "run").exists()
