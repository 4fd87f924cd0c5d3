import time

import pytest
from boards import train_tiny
from harness import command, metrics, train_small

import repertory
from deploy.placement import Placement
from protocol.formats.checkpoint import Checkpoint
from repertory._api.run import Run
from repertory._commands.fit import fit
from repertory._launch.launch import prepare_resume


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_epoch_is_one_pass_with_a_fresh_optimizer_and_the_old_run_is_untouched(tmp_path):
    old = train_tiny(tmp_path / "a", {"algorithm.sweep": True})
    before, size = contents(old.path), old.status()["replay"][0]["tables"]["positions"]["size"]
    result = command("fit", old.path, "--epochs", 5, "--out", tmp_path / "b")
    assert "epoch 5/5 | step " in result.stdout, result.stderr
    rows, batches = metrics(tmp_path / "b", "learner"), -(-size // 16)
    assert [row["step"] for row in rows] == [batches * epoch for epoch in range(1, 6)]
    assert rows[-1]["policy_loss"] < rows[0]["policy_loss"]
    assert Checkpoint.read(tmp_path / "b/checkpoints/latest").state["network/adam/0/step"] == 5 * batches
    first, last = Checkpoint.read(tmp_path / "b/checkpoints/step-0"), Checkpoint.read(old.path / "checkpoints/latest")
    assert all(first.networks[name].equal(last.networks[name]) for name in last.networks)
    assert contents(old.path) == before


def test_a_dqn_run_is_fitted_with_another_network_and_the_result_loads_and_resumes(tmp_path, capsys):
    old = train_small(tmp_path / "a", {"algorithm.prioritized": True})
    fit(old.path, 2, tmp_path / "b", {"algorithm.hidden": [8, 8]})
    assert "q: is another network" in capsys.readouterr().out
    assert repertory.load(tmp_path / "b").act([0, 0, 0, 0]) in (0, 1)
    updates = Run(tmp_path / "b").status()["updates"]
    prepare_resume(tmp_path / "b", {"stop.updates": updates + 20}, None, time.time()).supervise(Placement(serial=True))
    assert Run(tmp_path / "b").status()["updates"] == updates + 20


def test_settings_that_the_stored_replay_does_not_suit_are_refused(tmp_path):
    old = train_small(tmp_path / "a")
    for changes, cause in (({"algorithm.n_step": 4}, "4 steps ahead"), ({"env.id": "Acrobot-v1"}, "cannot change")):
        with pytest.raises(repertory.InputError, match=cause):
            fit(old.path, 1, tmp_path / "b", changes)
        with pytest.raises(repertory.InputError, match=cause):
            prepare_resume(old.path, changes, 1, time.time())
    assert not (tmp_path / "b").exists()
    with pytest.raises(repertory.InputError, match="not an empty folder"):
        fit(old.path, 1, old.path, {})
