"""`repertory sweep`: one sweep of real runs, and the rest with runs whose scores follow from their settings."""

import csv
import math
from pathlib import Path

import msgspec
import pytest
from harness import ENVIRONMENT, alive, flags, metrics, wait_for
from typer.testing import CliRunner

from deploy.placement import LOCAL
from deploy.ray.capacity import Offered
from protocol.errors import InputError, RunError
from protocol.formats.run_folder import STATUS_FORMAT, RunFolder, RunStatus
from repertory._launch.config import read_settings
from repertory._sweep import capacity, runner
from repertory._sweep.plan import Plan
from repertory._sweep.space import Range, parse_vary
from repertory.cli import app


def sweep(*arguments):
    return CliRunner().invoke(app, ["sweep", "dqn-cartpole", *map(str, arguments)], catch_exceptions=False).output


def summary(folder):
    with (folder / "summary.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_killed_sweep_carries_on_runs_nothing_twice_and_survives_a_failed_trial(tmp_path, spawn, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    changes = {"stop.steps": 5000, "replay.samples_per_insert": 1}
    vary = '--vary=env.kwargs.pay=[3.0, "=1+1"]'
    arguments = ["--env=faulty:Glitch-v0", vary, "--serial", "--jobs=1", "--out", tmp_path, *flags(changes)]
    first = spawn("sweep", "dqn-cartpole", *arguments)
    run = RunFolder(tmp_path / "trial-0-seed-0")
    wait_for(lambda: len(run.recorded("evaluation")) > 1, 200)
    children = first.children()
    first.kill()

    printed = sweep(*arguments)
    assert "Resuming trial-0-seed-0" in printed and "1 of 2 trials failed" in printed
    assert children and not alive(children)
    assert [row["env_steps"] for row in metrics(run.path, "evaluation")][:11] == list(range(0, 5001, 500))
    good, bad = summary(tmp_path)
    assert (good["state"], good["score"]) == ("finished", "30.0")
    assert (bad["state"], bad["env.kwargs.pay"], bad["score"]) == ("failed", "'=1+1", "") and bad["error"]
    assert read_settings(tmp_path / "best.toml").env.kwargs == {"pay": 3.0}
    assert (tmp_path / "report.html").exists()


@pytest.fixture
def started(monkeypatch):
    """Lists the runs that start. Each gains a tenth of its budget per poll, and scores best at a rate of 0.001."""
    names = []

    class Simulated:
        def __init__(self, arguments, log, lock, variables):
            options = dict(word.split("=", 1) for word in arguments if "=" in word)
            self.settings = read_settings(arguments[1], {"seed": int(options["--seed"])})
            self.folder = RunFolder(Path(options["--out"]))
            self.folder.path.mkdir(exist_ok=True)
            self.folder.write_config(self.settings)
            self.stopped = False
            names.append(self.folder.path.name)

        @property
        def ended(self):
            tenths = len(self.folder.recorded("evaluation"))
            score = tenths * (10 - abs(math.log10(self.settings.learner.learning_rate.start) + 3)) + self.settings.seed
            steps = tenths * self.settings.evaluation.every
            self.folder.record("evaluation", {"step": 0, "env_steps": steps, "seconds": 0, "mean_return": score})
            state = "finished" if tenths == 10 else "stopped"
            (self.folder.path / "status.json").write_bytes(
                msgspec.json.encode(RunStatus(STATUS_FORMAT, state, env_steps=steps, score=score))
            )
            return self.stopped or tenths == 10

        def stop(self):
            self.stopped = True

        def error(self):
            return ""

    monkeypatch.setattr(runner, "Child", Simulated)
    monkeypatch.setattr(runner, "POLL_SECONDS", 0)
    return names


def test_a_grid_has_a_row_for_each_setting_and_takes_more_seeds_later_but_no_other_change(tmp_path, started):
    arguments = [
        "--vary=learner.learning_rate=[0.1, 0.001]",
        "--vary=algorithm.hidden=[[8], [8, 8]]",
        "--out",
        tmp_path,
    ]
    sweep(*arguments, "--seeds=2")
    assert len(started) == 8
    sweep(*arguments, "--seeds=3")
    assert started[8:] == [f"trial-{number}-seed-2" for number in range(4)]
    rows = [list(row.values())[1:8] for row in summary(tmp_path)]
    assert rows[1] == ["0.1", "[8,8]", "finished", "3", "81.0", "80.0", "82.0"]
    assert rows[2] == ["0.001", "[8]", "finished", "3", "101.0", "100.0", "102.0"]
    assert read_settings(tmp_path / "best.toml").learner.learning_rate.start == 0.001
    for change, named in (("--set=algorithm.gamma=0.5", "another algorithm.gamma"), ("--trials=2", "no --trials")):
        with pytest.raises(InputError, match=named):
            sweep(*arguments, change)


def test_a_search_stops_poor_trials_early_and_carries_on_with_new_values(tmp_path, started):
    arguments = [
        "--vary=learner.learning_rate=[1e-7, 1]",
        "--vary=algorithm.hidden=[[8], [9]]",
        "--seeds=2",
        "--jobs=1",
    ]
    sweep(*arguments, "--trials=4", "--out", tmp_path)
    sweep(*arguments, "--trials=12", "--out", tmp_path)
    rows = summary(tmp_path)
    assert len({row["learner.learning_rate"] for row in rows}) == 12 and len(set(started)) == len(started)
    pruned = [row for row in rows if row["state"] == "pruned"]
    assert pruned and all(int(row["env_steps"]) <= 160_000 for row in pruned), "of 400,000"
    assert not any(f"trial-{row['trial']}-seed-1" in started for row in pruned)
    assert 1e-4 < read_settings(tmp_path / "best.toml").learner.learning_rate.start < 1e-2


def test_a_sweep_in_which_no_run_finishes_fails(tmp_path, started, monkeypatch):
    monkeypatch.setattr(runner.Child, "ended", True)
    monkeypatch.setattr(runner.Child, "error", lambda _: "the cause")
    with pytest.raises(RunError, match="the cause"):
        sweep("--out", tmp_path)


def test_two_numbers_are_a_range_of_the_settings_own_type():
    vary = [
        "replay.capacity=[1e4, 1e5]",
        "evaluation.epsilon=[1, 0]",
        "env.kwargs.n=[1, 5]",
        "patience={choices=[1,2]}",
    ]
    space = Plan("dqn-cartpole", {}, parse_vary(vary), 1, 5).space()
    assert list(space.values()) == [Range(1e4, 1e5, True), Range(0, 1, False), Range(1, 5, True), [1, 2]]
    assert [space[key].log for key in list(space)[:3]] == [True, False, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vary=algorithm.activation=[relu, tanh]"], "takes KEY=LIST"),
        (["--vary=learner.batch_size=[]"], "takes KEY=LIST"),
        (["--vary=learner.batch_size=[8, 8]"], "a value twice"),
        (["--vary=seed=[1, 2]"], "use --seeds"),
        (["--vary=algorithm.gama=[0.9]"], "Did you mean 'algorithm.gamma'"),
        (["--vary=learner.batch_size=[8, -1]"], "learner.batch_size"),
        (["--vary=algorithm.gamma=[0.9, 2]", "--trials=3"], "algorithm.gamma"),
        (["--trials=3"], "needs something to search"),
        (["--seeds=1001"], "at most 1,000 runs"),
        (["--set=stop.steps=0"], "must end"),
        (["--env=CartPol-v1"], "CartPol"),
    ],
)
def test_a_bad_sweep_is_refused_before_its_folder_is_made(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        sweep(*arguments, "--out", tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(InputError, match="neither a sweep nor an empty folder"):
        sweep("--out", tmp_path)


def test_as_many_runs_go_at_once_as_have_cores_memory_and_gpus(monkeypatch):
    run = read_settings("dqn-cartpole", {"actors.count": 3})

    def fitting(serial=False, gigabytes=1000, gpus=0, cluster=None):
        return capacity.fitting(run, 600 * 10**6, serial, gigabytes * 10**9, Offered(16, gpus), cluster)

    assert (fitting(), fitting(serial=True), fitting(serial=True, gigabytes=5), fitting(gigabytes=1)) == (4, 16, 5, 1)
    assert (fitting(gpus=2), fitting(cluster=Offered(40, 0)), fitting(cluster=Offered(400, 0))) == (2, 10, 16)
    monkeypatch.setattr(capacity, "count_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert [capacity.gpu_variables(run, slot, LOCAL)["CUDA_VISIBLE_DEVICES"] for slot in range(3)] == ["5", "7", "5"]
