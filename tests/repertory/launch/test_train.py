"""`train --out RUN --resume`, repeated as a scheduler would, and `--address auto`."""

import json
from types import SimpleNamespace

import pytest
from harness import SMALL, metrics

import repertory
from deploy.ray.setup import find_head
from protocol.formats.run_folder import RunFolder


def train(path, changes=None, preset="dqn-cartpole", **options):
    settings = SMALL | {"stop.updates": 20} | (changes or {})
    return repertory.train(preset, out=path, settings=settings, resume=True, serial=True, **options)


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_one_call_starts_a_run_leaves_it_alone_once_finished_and_continues_it_with_a_larger_budget(tmp_path, capsys):
    path = train(tmp_path / "run").path
    finished = contents(path)
    assert train(path).status()["updates"] == 20 and contents(path) == finished
    assert "has finished: its budget is spent" in capsys.readouterr().out
    status = train(path, {"stop.updates": 30}).status()
    assert (status["state"], status["launch"], status["updates"]) == ("finished", 1, 30)


def test_a_run_that_was_killed_after_its_last_update_is_evaluated_and_finishes(tmp_path):
    start = train(tmp_path / "start")
    run = train(tmp_path / "run", init_from=start)
    evaluations = len(metrics(run, "evaluation"))
    (run.path / "status.json").write_text(json.dumps(run.status() | {"state": "training"}))
    status = train(run.path, init_from=start).status()
    assert (status["state"], status["launch"], status["updates"]) == ("finished", 1, 20)
    assert len(metrics(run, "evaluation")) > evaluations


@pytest.mark.parametrize(
    "step",
    [
        "protocol.formats.run_folder.RunFolder.write_status",
        "protocol.formats.run_folder.RunFolder.write_config",
        "deploy.supervisor.Supervisor.run",
    ],
)
def test_a_launch_that_was_cut_short_is_made_good(step, tmp_path, monkeypatch):
    def cut_short(*_, **__):
        (tmp_path / ".config.toml.partial").write_text("format =")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(step, cut_short)
        train(tmp_path)
    assert train(tmp_path).status()["updates"] == 20


def test_a_folder_that_holds_something_else_is_refused_and_untouched(tmp_path):
    path = train(tmp_path).path
    before = contents(path)
    with pytest.raises(repertory.InputError, match=r"dqn on CartPole-v1 .*this command trains dqn on Acrobot-v1"):
        train(path, env="Acrobot-v1")
    with pytest.raises(repertory.InputError, match=r"algorithm\.hidden is refused on resume"):
        train(path, {"algorithm.hidden": [8]})
    before.pop(RunFolder(path).config)
    RunFolder(path).config.unlink()
    with pytest.raises(repertory.InputError, match="not an empty folder"):
        train(path)
    assert contents(path) == before


def test_a_run_needs_a_folder_that_will_be_there_next_time(tmp_path):
    with pytest.raises(repertory.InputError, match="--resume needs --out"):
        train(None)
    with pytest.raises(repertory.InputError, match="working_dir, which Ray deletes"):
        train(tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1/runs/a")
    assert not list(tmp_path.iterdir())


def test_address_auto_is_the_jobs_cluster_or_the_only_one_here_and_never_a_private_ray(monkeypatch):
    def raylet(head, labels=""):
        return SimpleNamespace(info={"name": "raylet", "cmdline": [f"--gcs-address={head}", f"--labels={labels}"]})

    processes = [raylet("127.0.0.1:1", '{"repertory-private": "yes"}')]
    monkeypatch.setattr("psutil.process_iter", lambda _: processes)
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    with pytest.raises(repertory.InputError, match="no Ray cluster has a node on this machine"):
        find_head()
    processes += [raylet("127.0.0.1:2")] * 2
    assert find_head() == "127.0.0.1:2"
    processes.append(raylet("127.0.0.1:3"))
    with pytest.raises(repertory.InputError, match=r"several Ray clusters. Name one: 127.0.0.1:2, 127.0.0.1:3"):
        find_head()
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:4")
    assert find_head() == "127.0.0.1:4"
