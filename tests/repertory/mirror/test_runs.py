"""Runs that are mirrored, lose their folder, and go on."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from harness import ENVIRONMENT, SMALL, flags, wait_for
from runs import opened, status_when
from typer.testing import CliRunner

import repertory
from repertory import InputError
from repertory._api.run import Run
from repertory._launch import mirroring
from repertory._mirror import stores
from repertory._mirror.mirror import Mirror
from repertory.cli import app

SECRET = "hunter2-hunter2"
TINY = SMALL | {"evaluation.episodes": 0, "stop.updates": 20}
RIG = """
from gymnasium.envs.classic_control import CartPoleEnv
class Rig(CartPoleEnv):
    def __init__(self, api_key):
        super().__init__()
        assert api_key != "***"
"""


def train(out, mirror, changes=None, config="dqn-cartpole", **options):
    settings = (TINY if config == "dqn-cartpole" else {}) | (changes or {})
    return repertory.train(config, out=out, mirror=mirror, settings=settings, serial=True, **{"resume": True} | options)


def printed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def log(run):
    return (run.path / "learner.log").read_text()


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder / "a", folder / "mirror")
    return folder


@pytest.fixture
def finished(_finished, tmp_path):
    """A finished run in `a`, and its mirror."""
    shutil.copytree(_finished, tmp_path, dirs_exist_ok=True)
    return Run(tmp_path / "a"), tmp_path / "mirror"


def test_a_run_goes_on_from_its_mirror_and_the_old_folder_cannot_undo_that(finished, tmp_path):
    old, mirror = finished
    steps = old.status()["env_steps"]
    new = train(tmp_path / "b", mirror, {"stop.updates": 40})
    assert "Restored update 20 " in log(new) and "the gate fills again" in log(new)
    (table,) = new.status()["replay"][0]["tables"].values()
    assert table["inserted"] >= 100 and new.status()["env_steps"] >= steps + table["inserted"]
    assert new.metrics()[: len(old.metrics())] == old.metrics()

    back = train(old.path, mirror, {"stop.updates": 40})
    assert back.status()["updates"] == 40 and Run(old.path / "superseded-1").status()["updates"] == 20


def test_a_mirror_is_not_overwritten_by_another_run_or_an_unasked_copy(finished, tmp_path):
    run, mirror = finished
    before = Mirror(mirror).newest()
    with pytest.raises(InputError, match="holds a run already"):
        train(tmp_path / "new", mirror, resume=False)
    with pytest.raises(InputError, match="have not mirrored this folder"):
        repertory.resume(run.path, minutes=1, serial=True)
    with pytest.raises(InputError, match="inside the run's folder"):
        train(tmp_path / "new", tmp_path / "new/mirror")
    with pytest.raises(InputError, match="so it is no mirror"):
        train(tmp_path / "new", run.path)
    (run.path / "mirror.json").unlink()
    with pytest.raises(InputError, match="holds another run"):
        train(run.path, mirror)
    assert Mirror(mirror).newest() == before and not (tmp_path / "new").exists()


def test_a_fetch_that_was_cut_short_is_made_again(finished, tmp_path, monkeypatch):
    real = stores.Folder.read
    calls = iter(range(6))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(stores.Folder, "read", lambda *arguments: (next(calls), real(*arguments))[1])
        train(tmp_path / "b", finished[1])
    assert (tmp_path / "b/status.json").exists() and not (tmp_path / "b/config.toml").exists()
    assert train(tmp_path / "b", finished[1]).status()["updates"] == 20


def test_status_logs_report_and_load_take_the_url(finished, url, tmp_path, monkeypatch):
    run, _ = finished
    train(run.path, url)  # a finished run is only copied
    monkeypatch.chdir(tmp_path)
    status = json.loads(printed("status", url, "--json"))
    assert (status["state"], status["updates"], status["mirror"]["url"]) == ("finished", 20, url)
    for where in (url, run.path):
        assert "s old" in printed("status", where)
    assert "finished" in printed("status", url, "--watch")
    assert printed("logs", url, "--follow") == log(run)
    assert printed("report", url) == "report.html\n" and url in Path("report.html").read_text()
    observations = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    for checkpoint in (None, 0):
        ours, theirs = (repertory.load(where, checkpoint).act_batch(observations) for where in (run.path, url))
        assert np.array_equal(ours, theirs)
    with pytest.raises(InputError, match=f"{url} has no checkpoint 7. It has: latest, 0"):
        repertory.load(url, 7)
    with pytest.raises(InputError, match="holds no mirror of a run"):
        printed("status", f"s3://runs/{tmp_path.name}-not" if "://" in url else f"file://{url}-not")


def test_a_mirror_has_no_secret_and_is_trusted_no_more_than_a_folder(tmp_path, monkeypatch):
    (tmp_path / "mirrored_rig.py").write_text(RIG)
    monkeypatch.syspath_prepend(tmp_path)
    mirror = tmp_path / "mirror"
    rig = {"env.id": "mirrored_rig:Rig", "evaluation.episodes": 1}
    key = {"env.kwargs": {"api_key": SECRET}}
    (train(tmp_path / "a", mirror, rig | key).path / "logs/actor-0.log").write_text(f"my key is {SECRET}")
    train(tmp_path / "a", mirror, rig | key, mirror_replay=True)
    held = b"".join(path.read_bytes() for path in mirror.glob("*/*"))
    keys = json.loads((tmp_path / "a/control.json").read_text())["secret_key"]
    assert b"mirrored_rig" in held and SECRET.encode() not in held and keys.encode() not in held

    with monkeypatch.context() as patch, pytest.raises(InputError, match="names what you have not launched"):
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "laptop"))
        patch.setattr("repertory._launch.trust._in_this_process", set())
        repertory.resume(tmp_path / "b", mirror=mirror, minutes=1, serial=True)
    with pytest.raises(InputError, match=r"api_key holds \*\*\*"):
        train(tmp_path / "b", mirror, rig | {"stop.updates": 25})
    with pytest.raises(InputError, match=r"api_key holds \*\*\*"):
        repertory.evaluate(tmp_path / "b", 1)
    run = train(tmp_path / "b", mirror, rig | key | {"stop.updates": 25})
    assert "Scores start anew" not in log(run) and "Restored replay's table" in log(run)
    assert train(tmp_path / "a", mirror, rig | {"stop.updates": 30}).status()["updates"] == 30  # it still has the key


@pytest.mark.parametrize(
    ("config", "changes", "replay"),
    [
        ("dqn-cartpole", {"replay.shards": 2}, True),
        ("dqn-cartpole", {"replay.shards": 2}, False),
        ("ppo", {"evaluation.episodes": 0, "algorithm.unroll_length": 4, "algorithm.epochs": 1}, False),
    ],
)
def test_shards_and_queues_go_on_with_their_replay_or_without(tmp_path, config, changes, replay):
    mirror = tmp_path / "mirror"
    first = train(tmp_path / "a", mirror, changes | {"stop.updates": 20}, config, mirror_replay=replay).status()
    run = train(tmp_path / "b", mirror, changes | {"stop.updates": 60}, config)
    assert run.status()["updates"] == 60 and run.status()["env_steps"] > first["env_steps"]
    assert ("Restored replay's table" in log(run), "the gate fills again" in log(run)) == (replay, not replay)


@pytest.mark.slow
def test_a_live_run_trains_through_a_silent_store_keeps_others_out_and_stops_once_it_is_replaced(
    bucket, s3, _s3, tmp_path, spawn, monkeypatch
):
    options = [*flags({"evaluation.episodes": 0}), "--serial", "--mirror", bucket]
    process = spawn("train", "dqn-cartpole", "--out", tmp_path / "a", *options, env=ENVIRONMENT | _s3[1])
    run = opened(tmp_path / "a")
    before = status_when(run, lambda status: status["mirror"] and status["mirror"]["age"] is not None)
    s3.send_signal(signal.SIGSTOP)
    try:
        before = status_when(run, lambda status: status["mirror"]["age"] > 11)  # a copy is under way, and hangs
        status_when(run, lambda status: status["updates"] > before["updates"] + 200)
    finally:
        s3.send_signal(signal.SIGCONT)
    status_when(run, lambda status: status["mirror"]["age"] < before["mirror"]["age"])
    with pytest.raises(InputError, match="is writing the mirror"):
        train(tmp_path / "b", bucket)
    assert not (tmp_path / "b").exists()

    monkeypatch.setattr(mirroring, "LOST_SECONDS", 0.0)  # as if the first head had been cut off for long
    updates = json.loads(printed("status", bucket, "--json"))["updates"]
    assert updates and train(tmp_path / "b", bucket).status()["state"] == "finished"
    wait_for(lambda: process.poll() is not None)
    assert "another head has its mirror" in run.status()["reason"]
    assert json.loads(printed("status", bucket, "--json"))["state"] == "finished"
