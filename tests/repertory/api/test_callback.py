"""`run.metrics()`, and the callback on each evaluation."""

import pytest
import torch
from harness import SMALL, train_small

import repertory
from protocol.formats.checkpoint import Checkpoint

ENDLESS = {"stop.updates": 10**6, "evaluation.share": 1}


def test_the_callback_gets_every_evaluation_and_changes_nothing_that_is_learned(tmp_path):
    rows = []
    run = train_small(
        tmp_path / "a", {"algorithm.noisy": True}, on_evaluation=lambda row: rows.append(row) or torch.rand(()) > 1
    )
    assert len(rows) >= 2 and rows == run.metrics("evaluation")
    assert {row["kind"] for row in run.metrics()} == {"learner", "evaluation"}
    assert run.status()["state"] == "finished"
    plain = train_small(tmp_path / "b", {"algorithm.noisy": True})
    weights = [Checkpoint.read(one.path / "checkpoints/latest").networks for one in (run, plain)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("serial", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_callback_stops_a_run_and_its_error_stops_the_resumed_one(tmp_path, serial):
    settings = SMALL | ENDLESS
    run = repertory.train(
        "dqn-cartpole", out=tmp_path, settings=settings, serial=serial, on_evaluation=lambda row: row["step"] > 0
    )
    assert run.status()["state"] == "stopped"
    earlier = run.metrics("evaluation")
    with pytest.raises(KeyError, match="no such key"):
        repertory.resume(run, serial=True, on_evaluation=lambda row: row in earlier or row["no such key"])
    assert run.status()["state"] == "stopped"


def test_a_callback_that_could_not_be_called_is_refused_before_a_folder_is_made(tmp_path):
    for options, cause in (({"on_evaluation": print, "detach": True}, "no detach"), ({"on_evaluation": 3}, "function")):
        with pytest.raises(repertory.InputError, match=cause):
            train_small(tmp_path / "a", **options)
    assert not (tmp_path / "a").exists()
