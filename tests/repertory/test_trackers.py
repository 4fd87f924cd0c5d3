"""Trackers get a run's metrics, and never harm it."""

import json
import sys
from unittest.mock import MagicMock

import psutil
import pytest
from harness import train_small, wait_for
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import repertory
from protocol.formats.run_folder import RunFolder
from repertory._launch.config import read_settings
from repertory._launch.trackers.processes import tracking
from repertory._launch.trackers.weights_and_biases import WeightsAndBiases


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_tracker_gets_each_row_once_across_a_resume_whatever_other_trackers_do(tmp_path):
    flaky = {"name": "trackers:FailsOnLearnerRows", "kwargs": {"name": "flaky.jsonl"}}
    run = train_small(tmp_path, {"trackers": ["trackers:Dies", flaky, "trackers:ToFile"]}, seed=5)
    assert run.status()["state"] == "finished"
    opening, ending, first = {"seed": 5}, {"state": "finished"}, run.metrics()
    assert lines(tmp_path / "flaky.jsonl") == [opening, *run.metrics("evaluation"), ending]
    log = (tmp_path / "learner.log").read_text()
    assert log.count("ConnectionError: the service is down") == 1
    assert "tracker trackers:Dies ended with exit code 3" in log
    repertory.resume(run, settings={"stop.updates": 70, "trackers": ["trackers:ToFile"]}, serial=True)
    later = [row for row in run.metrics()[len(first) :] if row["kind"] != "resume"]
    assert lines(tmp_path / "tracked.jsonl") == [opening, *first, ending, opening, *later, ending]


@pytest.mark.slow
def test_a_stalled_tracker_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("repertory._launch.trackers.processes.CLOSE_SECONDS", 0.1)
    folder = RunFolder(tmp_path)
    settings = read_settings({"trackers": ["trackers:Stalls"]})
    folder.write_config(settings)
    marker = tmp_path / "stalled.pid"
    with tracking(settings, folder):
        pid = int(wait_for(lambda: marker.exists() and marker.read_text()))
    assert not psutil.pid_exists(pid)
    assert "had not finished when the run ended" in folder.learner_log.read_text()


@pytest.mark.slow
def test_weights_and_biases_stores_the_evaluations_offline(tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setattr("repertory._launch.trackers.processes.CLOSE_SECONDS", 200)
    tracker = {"name": "wandb", "kwargs": {"mode": "offline", "project": "poles"}}
    run = train_small(tmp_path / "a", {"trackers": [tracker]})
    assert "Warning: tracker" not in (run.path / "learner.log").read_text()
    (stored,) = run.path.glob("wandb/offline-run-*/*.wandb")
    contents = stored.read_bytes()
    assert b"poles" in contents and b"batch_size" in contents
    assert contents.count(b"evaluation/mean_return") >= len(run.metrics("evaluation")) >= 2


@pytest.mark.parametrize(
    ("tracker", "cause"),
    [
        ("wand", "unknown tracker 'wand'. Did you mean 'wandb'"),
        ("trackers:Missing", "no tracker class 'Missing'"),
        ("pathlib:Path", "has no method `log`"),
        ({"name": "trackers:ToFile", "kwargs": {"nane": 1}}, "unexpected keyword argument 'nane'"),
    ],
)
def test_a_misnamed_tracker_is_refused_before_a_folder_is_made(tmp_path, tracker, cause):
    with pytest.raises(repertory.InputError, match=cause):
        train_small(tmp_path / "a", tracker=tracker)
    assert not (tmp_path / "a").exists()


def test_tensorboard_has_each_curve_over_environment_steps_too(tmp_path):
    run = train_small(tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("by_env_steps/evaluation/mean_return")
    expected = [(row["env_steps"], row["mean_return"]) for row in run.metrics("evaluation")]
    assert [(event.step, event.value) for event in events] == expected


def test_no_default_of_ours_overrides_a_variable_of_weights_and_biases(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    for name in ("RUN_ID", "NAME", "DIR", "RESUME", "PROJECT", "CONSOLE", "ERROR_REPORTING"):
        monkeypatch.setenv(f"WANDB_{name}", "chosen")
    WeightsAndBiases(tmp_path, {"actors": {"count": 1}})
    options = wandb.init.call_args.kwargs
    assert options.keys() == {"settings"} and "console" not in options["settings"]
    monkeypatch.delenv("WANDB_RUN_ID")
    WeightsAndBiases(tmp_path, {"actors": {"count": 1}})
    assert wandb.init.call_args.kwargs["id"] == "chosen"  # a resume continues the same curves
