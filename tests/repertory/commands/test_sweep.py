"""`repertory sweep`: one sweep of real runs, and the rest with runs whose scores follow from their settings."""

import csv
import datetime
import math
import os
import shutil
import signal
from pathlib import Path

import msgspec
import pytest
from harness import ENVIRONMENT, ROOT, alive, flags, metrics, wait_for
from typer.testing import CliRunner

from deploy.placement import LOCAL
from deploy.ray.setup import Offered
from protocol.errors import InputError, RunError
from protocol.formats.run_folder import STATUS_FORMAT, RunFolder, RunStatus, config_text
from repertory._launch import config
from repertory._launch.changes import changed_settings
from repertory._launch.config import read_settings
from repertory._report.page import write_report
from repertory._sweep import base_config, capacity, runner
from repertory._sweep.base_config import config_tree
from repertory._sweep.folder import SweepFolder
from repertory._sweep.plan import Plan
from repertory._sweep.space import Range, parse_vary
from repertory.cli import app

RATES = "--vary=learner.learning_rate=[0.1, 0.001]"
SEARCH = ("--vary=learner.learning_rate=[1e-5, 0.1]", "--jobs=1")
# With the preset `ppo`, the command of the sweeps in tests/fixtures_sweeps. Their runs keep no weights or replay.
RELEASED = (
    "--env=CartPole-v1",
    "--serial",
    "--set=stop.updates=2",
    "--set=algorithm.hidden=[8]",
    "--set=evaluation.episodes=2",
    "--vary=algorithm.gamma=[0.9, 0.99]",
)


def sweep(*arguments, source="dqn-cartpole"):
    return CliRunner().invoke(app, ["sweep", str(source), *map(str, arguments)], catch_exceptions=False).output


def summary(folder):
    with (folder / "summary.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_killed_sweep_carries_on_runs_nothing_twice_and_survives_a_failed_trial(tmp_path, spawn, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    changes = {"stop.steps": 5000, "replay.samples_per_insert": 1}
    vary = '--vary=env.kwargs.pay=[3.0, "=1+1"]'
    arguments = ["--env=faulty:Glitch-v0", vary, "--serial", "--jobs=1", "--seeds=1", "--out", tmp_path]
    arguments += flags(changes)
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
def scripted():
    """The final scores of some simulated runs by their names. A text is the run's error, and a signal is sent."""
    return {}


@pytest.fixture
def started(monkeypatch, scripted):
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
            script = scripted.get(self.folder.path.name)
            if isinstance(script, signal.Signals):
                os.kill(os.getpid(), scripted.pop(self.folder.path.name))
            elif isinstance(script, str):
                return True
            elif script is not None and tenths == 10:
                score = script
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
            script = scripted.get(self.folder.path.name)
            return script if isinstance(script, str) else ""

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
    # The margin is Student's 4.303 for three seeds, times a standard error of 1 / √3.
    assert rows[1] == ["0.1", "[8,8]", "finished", "3", "81.0", "78.515862", "83.484138"]
    assert rows[2] == ["0.001", "[8]", "finished", "3", "101.0", "98.515862", "103.48414"]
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


def verdicts(folder, printed):
    """Whether the console, the report and the heading of best.toml each say that there is no clear winner."""
    report = write_report([folder]).read_text()
    heading = (folder / "best.toml").read_text().splitlines()[0]
    return ["no clear winner" in text for text in (printed, report, heading)]


def script(scores, first_seed=0):
    """`scores` has a list for each trial."""
    return {
        f"trial-{number}-seed-{seed}": score
        for number, row in enumerate(scores)
        for seed, score in enumerate(row, first_seed)
    }


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("second", "clear"), [([50, 51, 52], True), ([2, 3, 4], False), ([1, 2, 3], False)])
def test_a_grid_has_three_seeds_and_a_winner_only_where_they_set_one_apart(tmp_path, started, scripted, second, clear):
    scripted |= script([[1, 2, 3], second])
    printed = sweep(RATES, "--out", tmp_path)
    assert sorted(started) == sorted(scripted)
    assert verdicts(tmp_path, printed) == [not clear] * 3
    assert ("Best is trial 1" in printed) == clear


def test_one_seed_gives_no_interval_and_no_winner(tmp_path, started):
    printed = sweep(RATES, "--seeds=1", "--out", tmp_path)
    cells = [(row["score"], row["score_low"], row["score_high"]) for row in summary(tmp_path)]
    assert cells == [("80.0", "", ""), ("100.0", "", "")]
    assert verdicts(tmp_path, printed) == [True] * 3


def test_a_trial_with_a_failed_seed_has_no_score_until_that_seed_is_tried_again(tmp_path, started, scripted):
    scripted |= script([[1, 2, 3], [50, 51, "it diverged"]])
    printed = sweep(RATES, "--out", tmp_path)
    assert [(row["state"], row["score"]) for row in summary(tmp_path)] == [("finished", "2.0"), ("failed", "")]
    assert read_settings(tmp_path / "best.toml").learner.learning_rate.start == 0.1
    assert verdicts(tmp_path, printed) == [True] * 3, "the seeds that did finish are better than the leader's"
    scripted["trial-1-seed-2"] = 52
    assert verdicts(tmp_path, sweep(RATES, "--out", tmp_path)) == [False] * 3
    assert [(row["score"], row["error"]) for row in summary(tmp_path)] == [("2.0", ""), ("51.0", "")]


def test_best_toml_goes_when_a_further_seed_of_its_trial_fails(tmp_path, started, scripted):
    sweep("--seeds=2", "--out", tmp_path)
    assert (tmp_path / "best.toml").exists()
    scripted["trial-0-seed-2"] = "it diverged"
    with pytest.raises(RunError, match="it diverged"):
        sweep("--seeds=3", "--out", tmp_path)
    assert not (tmp_path / "best.toml").exists()


def test_a_seed_that_fails_does_not_flatter_its_trial_to_the_search(tmp_path, started, scripted, monkeypatch):
    told = []
    monkeypatch.setattr(runner.Search, "end", lambda _, number, score, pruned: told.append(score))
    scripted |= script([[1, 3], [900, "it diverged"]])
    sweep(*SEARCH, "--trials=2", "--seeds=2", "--out", tmp_path)
    assert told == [2, None]
    assert [row["confirmed_seeds"] for row in summary(tmp_path)] == ["3", ""]


@pytest.mark.parametrize(("third", "clear"), [([20, 21, 22], True), ([2, 3, 4], False)])
def test_a_search_ranks_its_leaders_by_new_seeds_alone(tmp_path, started, scripted, monkeypatch, third, clear):
    monkeypatch.setattr(runner.Search, "is_poor", lambda *_: False)
    scripted |= script([[9000], [60], [50], [40]]) | script([[1, 2, 3], [0, 1, 2], third], 1000)
    printed = sweep(*SEARCH, "--trials=4", "--seeds=1", "--out", tmp_path)
    assert sorted(started) == sorted(scripted)
    scores = [(row["score"], row["confirmed_score"]) for row in summary(tmp_path)]
    assert scores == [("9000.0", "2.0"), ("60.0", "1.0"), ("50.0", f"{third[1]}.0"), ("40.0", "")]
    assert (tmp_path / "best.toml").read_text().startswith("# Trial 2")
    assert verdicts(tmp_path, printed) == [not clear] * 3
    assert (tmp_path / "report.html").read_text().count('type="checkbox" id="group-') == 4 + 3


def test_an_interrupted_confirmation_carries_on_and_its_seeds_stay_new_as_the_search_grows(
    tmp_path, started, scripted, monkeypatch
):
    monkeypatch.setattr(runner.Search, "is_poor", lambda *_: False)
    scripted |= script([[1], [2], [3]]) | script([[50, 51, 52], [4, 5, 6], [4, 5, 6], [1, 2, 3]], 1000)
    scripted["trial-1-seed-1001"] = signal.SIGINT
    with pytest.raises(RunError, match="stopped"):
        sweep(*SEARCH, "--trials=3", "--seeds=1", "--out", tmp_path)
    assert verdicts(tmp_path, "") == [False, True, True]
    assert [row["confirmed_score"] for row in summary(tmp_path)] == ["51.0", "", ""]

    started.clear()
    scripted["trial-1-seed-1001"] = 5
    assert "Best is trial 0" in sweep(*SEARCH, "--trials=3", "--out", tmp_path)
    assert started == ["trial-1-seed-1001", "trial-1-seed-1002", *(f"trial-2-seed-{1000 + n}" for n in range(3))]

    started.clear()
    scripted |= script([[1, 1], [2, 2], [3, 3], [900, 900]])
    assert "Best is trial 0" in sweep(*SEARCH, "--trials=4", "--seeds=2", "--out", tmp_path)
    own = ["trial-0-seed-1", "trial-1-seed-1", "trial-2-seed-1", "trial-3-seed-0", "trial-3-seed-1"]
    assert started == [*own, *(f"trial-3-seed-{1000 + n}" for n in range(3))]


def test_a_command_that_would_change_a_sweeps_results_is_refused_and_changes_no_file(tmp_path, started):
    same = ["--trials=2", "--seeds=2", "--set=seed=5", "--set=algorithm.gamma=0.5"]
    sweep(*SEARCH, *same, "--out", tmp_path)
    before = contents(tmp_path)
    for arguments, named in (
        ([*same, "--seeds=1"], "2 seeds"),
        ([*same, "--trials=1"], "2 trials"),
        ([*same, "--set=seed=6"], "another seed"),
        ([*same, "--minutes=1"], "another stop.minutes"),
        ([*same, "--set=env.kwargs.sutton_barto_reward=true"], "another env.kwargs.sutton_barto_reward"),
        ([*same, "--set=algorithm.name=ppo"], "another algorithm.name"),
        ([*same, "--vary=algorithm.n_step=[1, 5]"], "another --vary"),
        (same[:-1], "its own algorithm.gamma"),
    ):
        with pytest.raises(InputError, match=named):
            sweep(*SEARCH, *arguments, "--out", tmp_path)
    with pytest.raises(InputError, match="the preset dqn-cartpole"):
        sweep(*SEARCH, *same, "--env=CartPole-v1", "--out", tmp_path, source="dqn")
    assert contents(tmp_path) == before


def test_a_sweep_keeps_its_number_of_seeds_and_takes_a_setting_that_it_has_already(tmp_path, started):
    sweep("--seeds=4", "--out", tmp_path)
    before = summary(tmp_path)
    sweep("--set=stop.steps=4e5", "--out", tmp_path)
    assert len(started) == 4 and summary(tmp_path) == before


def test_an_edit_of_the_users_config_file_or_of_a_trials_is_refused(tmp_path, started):
    mine = tmp_path / "mine.toml"
    mine.write_text('preset = "dqn-cartpole"\nalgorithm.gamma = 0.5\n')
    sweep("--seeds=1", "--out", tmp_path / "sweep", source=mine)
    trial = tmp_path / "sweep/configs/trial-0.toml"
    for path, named in ((trial, "was edited"), (mine, "another algorithm.gamma")):
        path.write_text(path.read_text().replace("gamma = 0.5", "gamma = 0.6"))
        with pytest.raises(InputError, match=named):
            sweep("--seeds=2", "--out", tmp_path / "sweep", source=mine)
    assert len(started) == 1


@pytest.fixture
def change_preset(tmp_path, monkeypatch):
    """A function that changes a preset, as a later release might."""

    def change(name, changes):
        text = config_text(read_settings(name, changes))
        presets = shutil.copytree(config.PRESETS, tmp_path / "presets")
        (presets / f"{name}.toml").write_text(text)
        for module in (config, base_config):
            monkeypatch.setattr(module, "PRESETS", presets)

    return change


@pytest.mark.parametrize("min_size", [2000, 90_000], ids=["that suits the command", "that contradicts it"])
def test_a_changed_preset_neither_refuses_a_sweep_nor_reaches_its_trials(tmp_path, started, change_preset, min_size):
    out = tmp_path / "sweep"
    arguments = [*SEARCH, "--seeds=1", "--set=replay.capacity=5e4", "--out", out]
    sweep(*arguments, "--trials=1")
    change_preset("dqn-cartpole", {"algorithm.n_step": 2, "stop.steps": 99_999, "seed": 7, "replay.min_size": min_size})
    sweep(*arguments, "--trials=2")
    first, second = (read_settings(out / f"trial-{number}-seed-0/config.toml") for number in range(2))
    assert changed_settings(first, second) == ["learner.learning_rate"]


def test_a_search_over_algorithms_keeps_the_first_defaults_of_each(tmp_path, started, change_preset, monkeypatch):
    proposals = iter([("ppo", 0.1), ("ppo", 0.01)])
    propose = runner.Search.propose

    def scripted_propose(search, number):
        values = propose(search, number)
        if (out / f"configs/trial-{number}.toml").exists():
            return values
        return dict(zip(("algorithm.name", "learner.learning_rate"), next(proposals), strict=True))

    monkeypatch.setattr(runner.Search, "propose", scripted_propose)
    out = tmp_path / "sweep"
    arguments = [*SEARCH, '--vary=algorithm.name=["dqn", "ppo"]', "--seeds=1", "--out", out]
    sweep(*arguments, "--trials=1")
    change_preset("dqn-cartpole", {"algorithm.gamma": 0.5})
    sweep(*arguments, "--trials=2")
    first, second = (read_settings(out / f"configs/trial-{number}.toml") for number in range(2))
    assert second.algorithm["name"] == "ppo" and changed_settings(first, second) == ["learner.learning_rate"]


@pytest.mark.parametrize(
    "vary",
    [
        "stop.steps=[100_000, 200_000]",
        'env.id=["CartPole-v1", "Acrobot-v1"]',
        'algorithm.name=["dqn", "ppo"]',
        "env.kwargs=[{a = 1}, {b = 2020-01-01}]",
        "learner.learning_rate=[0.1, {start = 0.5}]",
    ],
)
def test_a_trial_built_from_the_stored_base_has_all_that_follows_from_its_values(tmp_path, vary):
    plan = Plan("dqn-cartpole", {}, parse_vary([vary]), None, None)
    folder = SweepFolder(tmp_path)
    folder.write(plan.new_file({}))
    for values in plan.check():
        assert config_tree(plan.carrying_on(folder).settings(values)) == config_tree(plan.settings(values))


def released(kind, tmp_path):
    return shutil.copytree(ROOT / f"tests/fixtures_sweeps/{kind}-format-1", tmp_path / kind)


def test_a_released_grid_is_reported_keeps_its_results_and_refuses_a_change(tmp_path, started):
    out = released("grid", tmp_path)
    assert "no clear winner: the lead of trial 0 over trial 1" in write_report([out]).read_text()
    sweep(*RELEASED, "--out", out, source="ppo")
    assert not started
    assert [(row["seeds"], row["score"]) for row in summary(out)] == [("1", "120.5"), ("1", "86.0")]
    for source, more, named in (("ppo", ["--set=seed=1"], "another seed"), ("dqn", [], "another algorithm.name")):
        with pytest.raises(InputError, match=named):
            sweep(*RELEASED, *more, "--out", out, source=source)


def test_a_released_search_carries_on_with_the_settings_of_its_day(tmp_path, started, change_preset):
    out = released("search", tmp_path)
    assert "have not been confirmed" in write_report([out]).read_text()
    change_preset("ppo", {"env.id": "CartPole-v1", "algorithm.clip": 0.1, "learner.batch_size": 8})
    sweep(*RELEASED, "--trials=3", "--out", out, source="ppo")
    assert len(started) == 1 + 3 * 3
    old, new = (read_settings(out / f"configs/trial-{number}.toml") for number in (0, 2))
    assert changed_settings(old, new) == ["algorithm.gamma"]


@pytest.mark.slow
def test_a_further_seed_of_a_released_grid_trains_with_the_settings_of_its_first(tmp_path):
    out = released("grid", tmp_path)
    sweep(*RELEASED, "--seeds=2", "--out", out, source="ppo")
    assert [(row["state"], row["seeds"]) for row in summary(out)] == [("finished", "2")] * 2
    old, new = (read_settings(out / f"trial-1-seed-{seed}/config.toml") for seed in range(2))
    assert changed_settings(old, new) == ["seed"]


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


def test_a_varied_date_stays_a_date_in_the_sweeps_file_and_its_trials_configs(tmp_path):
    plan = Plan("dqn-cartpole", {}, parse_vary(["env.kwargs.day=[2020-01-01, 2021-02-03]"]), 1, None)
    folder = SweepFolder(tmp_path)
    folder.write(plan.new_file({}))
    plan = plan.carrying_on(folder)
    plan.write_configs([1])
    assert read_settings(folder.config(1)).env.kwargs == {"day": datetime.date(2021, 2, 3)}
