"""The diagnostics that every algorithm gets."""

import pytest
import torch
from harness import metrics

import repertory
from protocol.formats.checkpoint import Checkpoint

SMALL = {"algorithm.hidden": [8], "evaluation.episodes": 0, "learner.batch_size": 16, "replay.min_size": 16}
SMALL |= {"env.id": "cues:Cue", "stop.updates": 6}


@pytest.fixture(autouse=True)
def _measured_at_every_line(monkeypatch):
    monkeypatch.setattr("learner.vitals.MOST_TIME", float("inf"))


@pytest.mark.parametrize("preset", ["ppo", "impala", "dqn", "r2d2", "sac"])
def test_ranges_and_returns_are_in_the_environments_units_and_leave_out_last_rows(tmp_path, preset):
    kwargs = {"readings": [293, 294], "pay": 1000, "final": 1e6, "continuous": preset == "sac"}
    run = repertory.train(preset, out=tmp_path, settings=SMALL | {"env.kwargs": kwargs}, serial=True)
    row = metrics(run.path, "learner")[-1]
    assert [row[f"{name}_{end}"] for name in ("observation", "reward") for end in ("min", "max")] == [293, 294, 0, 1000]
    assert (row["varying_inputs"], row["episode_length"]) == (1, 1)
    assert row["realised_return"] == pytest.approx(500, rel=0.6)
    assert row["weight_change"] > 0 and row["gradient_norm"] > 0 and row["predicted_return"] != 0
    assert ("actions_at_bounds" in row) == (preset == "sac")


def test_how_often_they_are_measured_does_not_change_a_serial_run(tmp_path, monkeypatch):
    monkeypatch.setattr("learner.log.PROGRESS_FOR_A_ROW", 1)
    settings = SMALL | {"env.kwargs.continuous": True, "stop.updates": 30}
    weights = []
    for seconds in (1e-6, 1000):
        changes = settings | {"learner.log_seconds": seconds}
        run = repertory.train("sac", out=tmp_path / str(seconds), settings=changes, serial=True)
        weights.append(Checkpoint.read(run.path / "checkpoints/latest").networks)
        assert (len(metrics(run.path, "learner")) > 1) == (seconds < 1)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
