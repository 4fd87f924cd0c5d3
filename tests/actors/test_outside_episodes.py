"""`client.episode()`: simulators that run their own loop."""

import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
from harness import ROOT, wait_for

import repertory
from actors.inference_server import InferenceServer
from actors.outside import episodes, lanes
from learner.loop import Learner
from protocol.errors import InputError
from protocol.tables import Window
from protocol.transport.access import Keys, free_address

COUNTER = {"observation": {"type": "Box", "low": 0, "high": 100, "shape": [1]}, "actions": 3, "masked": True}
OUTSIDE = {"env.id": "Repertory/Outside-v0", "actors.count": 0, "evaluation.episodes": 0}


@pytest.fixture
def serving(stage, monkeypatch):
    """Starts an inference server, and maybe a learner, in a thread. Gives its stage, its lock and the access file."""
    monkeypatch.setattr(episodes, "RECONNECT_SECONDS", 0.0)
    monkeypatch.setattr(lanes.Lanes.tend, "__defaults__", (0.0,))  # an ended episode is sent at once
    done, lock = threading.Event(), threading.Lock()

    def work(staged, roles):
        while not done.is_set():
            with lock:
                for role in (staged.server, *roles):
                    role.step(0.0)
            done.wait(0.0005)

    def start(kwargs, changes=None, preset="dqn-cartpole", on_update=None):
        staged = stage(OUTSIDE | {"env.kwargs": kwargs} | (changes or {}), preset)
        path = staged.folder.path
        address = free_address(path, "act")
        Keys.of(path).grant(path, staged.server.address, act=address)
        roles = [stack.enter_context(closing(InferenceServer(staged.experiment, staged.role_context(), address)))]
        if on_update:
            roles.append(stack.enter_context(closing(Learner(staged.experiment, staged.role_context()))))
            roles[-1].on_update = on_update
        else:
            staged.publish(staged.algorithm.networks())
        thread = threading.Thread(target=work, args=(staged, roles))
        thread.start()
        stack.callback(thread.join)
        stack.callback(done.set)
        return staged, lock, path / "connection.json"

    with ExitStack() as stack:
        yield start


def count(episode, first, steps, terminated=None):
    """Show `first`, and then one more at each step, which pays 1. Only the action `shown % 3` is legal."""
    action = episode.start([first], action_mask=np.eye(3)[first % 3])
    for shown in range(first + 1, first + steps + 1):
        assert action == (shown - 1) % 3
        if shown == first + steps and terminated is not None:
            episode.end([shown], 1, terminated=terminated)
        else:
            action = episode.step([shown], 1, action_mask=np.eye(3)[shown % 3])


def test_rows_are_cut_and_a_client_that_leaves_or_dies_leaves_a_truncation(serving):
    staged, lock, access = serving(COUNTER, {"replay.min_size": 1, "replay.samples_per_insert": 0})
    with repertory.connect(access) as client:
        for first, terminated in ((10, True), (20, False), (30, None)):
            with client.episode() as episode:
                count(episode, first, 2, terminated)
    with repertory.connect(access) as client:
        count(client.episode(), 40, 2)

    def stored():
        with lock:
            return staged.status().env_steps == 8

    wait_for(stored)
    with lock:
        data = staged.sample(500, {"observation": Window((0, 1))}, ["action", "reward", "discount"]).data
        results = staged.status().results
    columns = (*data["observation"].reshape(500, 2).T, data["action"], data["reward"], data["discount"])
    expected = {(shown, shown + 1, shown % 3, 1, shown != 11) for shown in (10, 11, 20, 21, 30, 31, 40, 41)}
    assert set(zip(*(column.tolist() for column in columns), strict=True)) == expected
    assert results.mean_return == 2


def test_ppo_gets_the_log_probabilities_stacks_and_memory_with_which_it_acted(serving):
    kwargs = {
        "observation": {"near": [2], "kind": 3},
        "actions": {"turn": 2, "push": {"type": "Box", "low": [0], "high": [5]}},
    }
    changes = {"algorithm.lstm": 4, "env.history": 2, "learner.learning_rate": 0, "learner.log_seconds": 0.01}
    changes |= {"algorithm.normalize_observations": False, "algorithm.minibatches": 1}
    updates = []
    staged, lock, access = serving(kwargs, changes, "ppo", lambda *_: updates.append(1))
    random = np.random.default_rng(0)

    def seen():
        return {"near": random.uniform(-1, 1, 2), "kind": int(random.integers(3))}

    with repertory.connect(access) as client:
        while len(updates) < 4:
            with client.episode() as one, client.episode() as other:
                actions = [one.start(seen()), other.start(seen())]
                for _ in range(random.integers(1, 9)):
                    actions += [one.step(seen(), 1.0), other.step(seen(), 0.0)]
                one.end(seen(), 1.0, terminated=True)
            assert all(action["turn"] in (0, 1) and 0 <= action["push"][0] <= 5 for action in actions)
    with lock:
        rows = staged.folder.recorded("learner")
    assert rows and all(row["kl"] < 1e-8 and not row["skipped_batches"] for row in rows)


def test_a_mistake_is_refused_by_name_and_the_episode_goes_on(serving):
    *_, access = serving(COUNTER)
    with repertory.connect(access) as client, client.episode() as episode:
        with pytest.raises(InputError, match="call `start` first"):
            episode.step([1], 0)
        episode.start([0], action_mask=[1, 0, 0])
        for observation, mask, cause in (
            ([1, 2], [1, 1, 1], "shape"),
            ([np.nan], [1, 1, 1], "NaN|nan|finite"),
            ([1], None, "needs its action_mask"),
            ([1], [0, 0, 0], "allows no action"),
        ):
            with pytest.raises(InputError, match=cause):
                episode.step(observation, 0, action_mask=mask)
        assert episode.step([1], 0, action_mask=[0, 0, 1]) == 2


def test_the_example_gives_a_run_its_scores_and_needs_no_torch(tmp_path):
    example = ROOT / "examples/own_loop.py"
    assert len(example.read_text().splitlines()) < 25
    settings = {"stop.score": 60, "evaluation.episodes": 3, "evaluation.full_episodes": 5, "evaluation.share": 0.3}
    run = repertory.train(example.with_suffix(".toml"), out=tmp_path, settings=settings, serial=True, detach=True)
    try:
        wait_for((tmp_path / "connection.json").exists)
        without_torch = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(example)!r})"
        with subprocess.Popen([sys.executable, "-c", without_torch, tmp_path / "connection.json"]) as client:
            with suppress(AssertionError):
                wait_for(lambda: client.poll() is not None or run.status()["state"] == "finished")
            client.kill()
    finally:
        run.stop()
    assert "reached stop.score" in run.status()["reason"]
    assert run.metrics("evaluation")[-1]["mean_return"] >= 60
    assert repertory.evaluate(run, 20, env="CartPole-v1")["mean_return"] > 40
