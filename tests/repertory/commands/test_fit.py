"""`repertory fit`: training a new run on an old run's replay."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from boards import train_tiny
from harness import command, metrics, optimizer_steps, train_small
from runs import opened, status_when

import repertory
from deploy.placement import Placement
from protocol.formats.checkpoint import Checkpoint
from repertory._api.run import Run
from repertory._commands.fit import fit
from repertory._launch.resume import prepare_resume


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_an_epoch_is_one_pass_with_a_fresh_optimizer_and_the_old_run_is_untouched(tmp_path):
    old = train_tiny(tmp_path / "a", {"algorithm.sweep": True})
    before = contents(old.path)
    size = old.status()["replay"][0]["tables"]["positions"]["size"]
    result = command("fit", old.path, "--epochs", 5, "--out", tmp_path / "b")
    assert "epoch 5/5 | update " in result.stdout, result.stderr
    rows = metrics(tmp_path / "b", "learner")
    batches = math.ceil(size / 16)
    assert [row["step"] for row in rows] == [batches * epoch for epoch in range(1, 6)]
    assert rows[-1]["policy_loss"] < rows[0]["policy_loss"]
    assert optimizer_steps(tmp_path / "b/checkpoints/latest", "network/adam") == 5 * batches
    first = Checkpoint.read(tmp_path / "b/checkpoints/step-0")
    last = Checkpoint.read(old.path / "checkpoints/latest")
    assert all(first.networks[name].equal(last.networks[name]) for name in last.networks)
    assert contents(old.path) == before


def test_a_dqn_run_is_fitted_with_another_network_and_the_result_loads_and_resumes(tmp_path, capsys):
    old = train_small(tmp_path / "a", {"algorithm.prioritized": True})
    fit(old.path, 2, tmp_path / "b", {"algorithm.hidden": [8, 8]})
    assert "q: is another network" in capsys.readouterr().out
    assert repertory.load(tmp_path / "b").act([0, 0, 0, 0]) in (0, 1)
    updates = Run(tmp_path / "b").status()["updates"]
    prepare_resume(tmp_path / "b", {"stop.updates": updates + 20}, None, time.monotonic()).supervise(
        Placement(serial=True)
    )
    assert Run(tmp_path / "b").status()["updates"] == updates + 20


def test_a_fit_of_several_tasks_starts_from_the_shared_layers_and_from_those_of_each_task(tmp_path):
    tasks = {"env.id": ["games:Probe-v0", "games:Masked-v0"], "algorithm.hidden": [8, 8], "evaluation.episodes": 0}
    old = train_small(tmp_path / "a", tasks | {"stop.updates": 5})
    fit(old.path, 1, tmp_path / "b", {})
    first = Checkpoint.read(tmp_path / "b/checkpoints/step-0")
    last = Checkpoint.read(old.path / "checkpoints/latest")
    torch.testing.assert_close(first.networks, last.networks, rtol=0, atol=0)


def test_a_network_with_fewer_layers_than_the_saved_one_starts_fresh(tmp_path, capsys):
    old = train_small(tmp_path / "a", {"algorithm.hidden": [8, 8], "stop.updates": 5, "evaluation.episodes": 0})
    fit(old.path, 1, tmp_path / "b", {"algorithm.hidden": [8]})
    assert "q: is another network" in capsys.readouterr().out


def test_settings_that_the_stored_replay_does_not_suit_are_refused(tmp_path):
    old = train_small(tmp_path / "a")
    for changes, cause in (({"algorithm.n_step": 4}, "4 steps ahead"), ({"env.id": "Acrobot-v1"}, "cannot change")):
        with pytest.raises(repertory.InputError, match=cause):
            fit(old.path, 1, tmp_path / "b", changes)
        with pytest.raises(repertory.InputError, match=cause):
            prepare_resume(old.path, changes, 1, time.monotonic())
    assert not (tmp_path / "b").exists()
    with pytest.raises(repertory.InputError, match="not an empty folder"):
        fit(old.path, 1, old.path, {})


def test_stop_ends_a_fit_and_saves_its_updates(tmp_path):
    old = train_small(tmp_path / "a", {"stop.updates": 5, "evaluation.episodes": 0})
    with ThreadPoolExecutor() as pool:
        fitting = pool.submit(fit, old.path, 10**6, tmp_path / "b", {})
        run = opened(tmp_path / "b")
        try:
            status_when(run, lambda status: status["updates"])
            with pytest.raises(repertory.InputError, match="a fit has no actors"):
                run.scale(2)
        finally:
            run.stop()
        fitting.result()
    status = run.status()
    assert (status["state"], status["reason"]) == ("stopped", "on request (STOP)")
    assert Checkpoint.read(run.path / "checkpoints/latest").counters.updates == status["updates"]
