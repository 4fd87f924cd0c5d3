"""Findings: each rule on metrics that show it and on some that nearly do, and their way to the user."""

import json

import pytest
from harness import metrics
from typer.testing import CliRunner

import repertory
from deploy.diagnosis import HIDDEN_STATE, STALE_INPUTS, findings
from deploy.evidence import Evidence
from protocol.formats.run_folder import RunStatus
from protocol.messages import Episode
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory._launch.first_findings import check_findings, launch_findings
from repertory._report.page import write_report
from repertory.cli import app
from replay_server.client_stats import Scores

STUCK = {"first_return": 20, "mean_return": 22, "best_return": 120, "episode_length": 22, "learning_rate": 1e-3}
STUCK |= {"varying_inputs": 4, "reward_min": 1, "reward_max": 1, "gamma": 0.99, "predicted_return": 15}
STUCK |= {"weight_change": 0.5, "entropy": 0.5}
SOLVED = {"mean_return": 480, "best_return": 500, "episode_length": 480}
UNPAID = dict.fromkeys(("first_return", "mean_return", "best_return", "reward_min", "reward_max"), 0)


def causes(*rows, **status):
    evidence = Evidence()
    evidence.add({"kind": "learner", "step": step} | STUCK | row for step, row in enumerate(rows, 1))
    known = {"state": "training", "progress": 0.5, "env_steps": 50_000} | status
    return [finding.cause for finding in findings(evidence, RunStatus(1, **known))]


@pytest.mark.parametrize(
    ("symptoms", "cause"),
    [
        ({"varying_inputs": 0}, "The observation never varies"),
        (UNPAID, "The reward is always 0"),
        ({"learning_rate": 0.5, "weight_change": 40, "entropy": 0}, "The learning rate is far too high"),
        ({"learning_rate": 1e-7, "weight_change": 1e-4}, "The learning rate is far too low"),
        ({"predicted_return": -1e5}, "The values diverge"),
        ({"gamma": 0.5}, "The horizon is too short"),
        ({"entropy": 0.001}, "The policy stopped exploring before it learned"),
        ({"kl": 5, "clip_fraction": 0.5}, "Each update changes the policy far too much"),
    ],
)
def test_a_symptom_is_a_finding_only_once_the_run_should_have_learned_and_has_not(symptoms, cause):
    before = symptoms | {"entropy": 0.5}
    assert causes(before, symptoms, symptoms)[0] == cause
    assert causes(before, *[symptoms] * 2, progress=0.1) == causes(before, *[symptoms | SOLVED] * 2) == causes({}) == []
    assert causes(symptoms, {"kind": "resume"}, {}) == []


def test_the_end_of_a_schedule_after_a_late_resume_is_no_rate_that_is_too_low():
    low = {"learning_rate": 1e-7, "weight_change": 1e-4}
    assert causes(*[{}] * 20, {"kind": "resume"}, low, low) == []
    assert causes({}, {"kind": "resume"}, *[low] * 20) == ["The learning rate is far too low"]


def test_a_failure_that_ends_the_costs_for_free_is_a_finding():
    quits = {"first_return": -3, "mean_return": -3, "episode_length": 3, "reward_min": -1, "reward_max": -1}
    quits |= {"realised_return": -3, "is_success": 0}
    assert causes(quits) == ["The reward pays for ending early"]
    times_out = {"first_return": -200, "mean_return": -200, "episode_length": 200, "realised_return": -100}
    for sound in ({"is_success": 0.9}, {"reward_min": -100, "mean_return": -102}, times_out):
        assert causes(quits | sound) == []


def test_lucky_first_episodes_do_not_count_as_the_starting_level():
    scores = Scores()
    for score, count, first_return in ((1, 19, None), (1, 1, 1), (-1, 30, -0.2), (1, 50, -0.2), (-1e300, 50, -0.2)):
        scores.add_episodes([Episode(score, 1)] * count)
        assert scores.results().first_return == first_return
    assert scores.results().std_return == pytest.approx(5e299)


@pytest.mark.parametrize("every", [6000, 0], ids=["evaluated early", "evaluated after the end"])
def test_where_early_episodes_are_not_scored_the_starting_level_is_the_untrained_policys_evaluation(tmp_path, every):
    settings = {"actors.short_episodes": 100, "stop.steps": 12_000}
    settings |= {"evaluation.every": every, "evaluation.episodes": 1, "evaluation.full_episodes": 1}
    run = repertory.train("ppo", env="Pendulum-v1", out=tmp_path, settings=settings, serial=True)
    evidence = Evidence()
    evidence.add(map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines()))
    first = metrics(run.path, "evaluation")[0]
    assert (first["step"], first["mean_return"]) == (0, evidence.first_return)


def suspected(cause):
    return {"kind": "finding", "cause": cause, "evidence": "Random play", "remedy": "Mend it"}


def test_hidden_state_is_a_finding_only_if_the_run_then_lags():
    hidden, lucky = suspected(HIDDEN_STATE), {"mean_return": 60, "std_return": 100}
    assert causes(hidden, lucky) == causes(hidden, lucky, {"kind": "resume"}, lucky) == [HIDDEN_STATE]
    assert causes(hidden) == causes(hidden, lucky, progress=0.1) == causes(hidden, SOLVED) == []


def test_an_observation_that_stays_fixed_is_a_finding_only_if_the_run_ends_without_a_sure_gain():
    stale, noisy = suspected(STALE_INPUTS), {"std_return": 30}
    assert causes(stale, noisy, state="finished") == [STALE_INPUTS]
    assert causes(stale, noisy) == causes(stale, noisy | {"mean_return": 40}, state="finished") == []
    assert causes(stale, noisy | {"varying_inputs": 0}, state="finished") == ["The observation never varies"]


def test_updates_were_too_large_even_if_the_schedule_has_shrunk_the_last():
    large, small = ({"kl": kl, "clip_fraction": 0.5} for kl in (5, 0.1))
    assert causes(*[large] * 4, *[small] * 3) == ["Each update changes the policy far too much"]
    assert causes(large, *[small] * 3) == causes({"kl": 5}) == []


def test_a_bandit_needs_no_observation():
    assert causes({"varying_inputs": 0, "episode_length": 1}) == []


def test_a_gap_takes_four_poor_evaluations_in_a_row():
    poor, good = ({"kind": "evaluation", "mean_return": score} for score in (30, 490))
    assert causes(SOLVED, *[poor] * 4) == ["Evaluation scores far less than training"]
    assert causes(SOLVED, poor, poor, good, poor, poor) == []


def test_a_score_that_still_rose_is_told_only_at_the_end_of_the_budget():
    rising = [{"mean_return": score, "best_return": 500} for score in range(50, 500, 50)]
    assert causes(*rising, state="finished", progress=1) == ["The score was still rising when the budget ended"]
    assert causes(*rising, state="finished", progress=1, env_steps=500) == []
    assert causes(*rising, {"mean_return": 500, "best_return": 500}, state="finished", progress=1) == []
    assert causes(*rising) == causes(*rising, *[rising[-1]] * 5, state="finished", progress=1) == []


def test_a_rise_that_luck_explains_is_no_learning():
    low = {"learning_rate": 1e-7, "weight_change": 1e-4, "first_return": -0.32, "best_return": 1}
    rows = [low | {"mean_return": score} for score in (-0.32, -0.29, -0.28, -0.27, -0.15)]
    ended = {"state": "finished", "progress": 1}
    assert causes(*[row | {"std_return": 0.95} for row in rows], **ended) == ["The learning rate is far too low"]
    assert causes(*rows, **ended) == ["The score was still rising when the budget ended"]


def test_a_fall_is_told_only_if_it_lasts_to_the_end():
    fell, ended = [{}, *[SOLVED] * 3, {"mean_return": 100}], {"state": "finished", "progress": 1}
    assert causes(*fell, **ended) == ["The score has fallen"]
    assert causes(*fell) == causes(*fell, *[SOLVED] * 4, **ended) == []
    assert causes({}, *[SOLVED] * 3, {"mean_return": 300}, **ended) == []


def test_episodes_of_one_step_are_a_finding_where_they_were_longer_and_nothing_was_learned():
    longer, bandit = ({"kind": "evaluation", "step": 0, "mean_length": length} for length in (30, 1))
    short = {"episode_length": 1}
    assert causes(longer, short) == ["Episodes have shrunk to one step"]
    assert causes(bandit, short) == causes(longer, SOLVED | short) == []


def test_a_return_that_rises_as_successes_vanish_is_a_finding():
    assert causes({"is_success": 0.4}, *[SOLVED | {"is_success": 0.01}] * 3) == ["The reward pays for failing"]
    assert causes({"is_success": 0}, *[SOLVED | {"is_success": 0}] * 3) == []
    assert causes({"is_success": 0.4}, *[SOLVED | {"is_success": 0.9}] * 3) == []


def test_a_run_that_ends_before_its_first_timed_entry_has_a_curve_and_is_diagnosed(tmp_path, monkeypatch):
    monkeypatch.setattr("protocol.process.meters.HEARTBEAT_SECONDS", 0)
    settings = {"stop.steps": 12_000, "learner.log_seconds": 600, "learner.learning_rate": 1e-7}
    settings |= {"learner.batch_size": 8, "evaluation.episodes": 0}
    run = repertory.train("ppo", env="CartPole-v1", out=tmp_path, settings=settings, serial=True)
    rows = metrics(run.path, "learner")
    assert 6 <= len(rows) <= 11 and 5 < rows[-1]["std_return"] < 25
    assert [finding["cause"] for finding in run.status()["findings"]] == ["The learning rate is far too low"]


def broken(kind, id="CartPole-v1", **kwargs):
    return {"env.id": f"support.broken:{kind}", "env.kwargs": {"id": id, **kwargs}}


@pytest.mark.parametrize(
    ("changes", "cause", "at_launch"),
    [
        (broken("blind"), "No step changes", True),
        (broken("Stale"), "No step changes", True),
        (broken("Uncleared"), "one step", False),
        (broken("paying", factor=0), "always 0", False),
        (broken("numb", "Pendulum-v1"), "change nothing", True),
        (broken("paying", factor=-1), "ending early", True),
        ({"algorithm.body": "support.broken:Dropping"}, "other probabilities", True),
        *(({"env.id": env}, None, False) for env in ("CartPole-v1", "Acrobot-v1", "CliffWalking-v1", "Pendulum-v1")),
        *(({"env.id": env}, None, False) for env in ("Blackjack-v1", "Repertory/Recall-v0")),
    ],
)
def test_what_shows_before_training(monkeypatch, changes, cause, at_launch):
    for limit in ("LAUNCH_SECONDS", "CHECK_SECONDS"):
        monkeypatch.setattr(f"repertory._launch.first_findings.{limit}", 60)
    experiment = build_experiment(read_settings("ppo", changes))
    found = check_findings(experiment, slow=False)
    assert [cause in finding.cause for finding in found] == [True] * bool(cause)
    assert [cause in finding.cause for finding in launch_findings(experiment, slow=False)] == [True] * at_launch


@pytest.mark.parametrize(
    ("preset", "changes", "frames"),
    [
        ("impala", {}, 4),
        ("impala", {"env.history": 2}, None),
        ("impala", {"algorithm.lstm": 8}, None),
        ("impala", {"learner.init_from": "trained"}, None),
        ("dqn", {"env.wrappers": []}, None),
        ("dqn", {"env.id": "Repertory/Recall-v0", "env.wrappers": [], "env.history": 2}, 16),
    ],
)
def test_hidden_state_is_suspected_where_the_policy_remembers_too_little(monkeypatch, preset, changes, frames):
    for limit in ("choices.MAX_TEST_SECONDS", "first_findings.LAUNCH_SECONDS"):
        monkeypatch.setattr(f"repertory._launch.{limit}", 600)
    hidden = {"env.id": "CartPole-v1", "env.wrappers": ["support.cartpoles:hide_velocities"]}
    experiment = build_experiment(read_settings(preset, hidden | changes))
    found = launch_findings(experiment, slow=False)
    assert [f"env.history = {frames}," in finding.remedy for finding in found] == [True] * bool(frames)


def test_an_environment_that_raises_in_random_play_fails_a_check_and_not_a_launch(monkeypatch):
    for limit in ("LAUNCH_SECONDS", "CHECK_SECONDS"):
        monkeypatch.setattr(f"repertory._launch.first_findings.{limit}", 60)
    experiment = build_experiment(read_settings("dqn", {"env.id": "games:Probe-v0", "env.kwargs.fail": True}))
    assert launch_findings(experiment, slow=False) == []
    with pytest.raises(ZeroDivisionError):
        check_findings(experiment, slow=False)


def test_a_live_run_says_a_finding_once_and_status_diagnose_and_the_metrics_have_it(tmp_path):
    settings = broken("paying", factor=0) | {"stop.steps": 6000, "learner.log_seconds": 0.01, "evaluation.episodes": 0}
    run = repertory.train("ppo", out=tmp_path / "a", settings=settings | {"learner.batch_size": 16}, serial=True)
    repertory.resume(run, settings={"stop.steps": 8000}, serial=True)
    log = (run.path / "learner.log").read_text()
    assert log.count("Finding: The reward is always 0") == 1
    found = json.loads(CliRunner().invoke(app, ["diagnose", str(run.path), "--json"]).stdout)["findings"]
    assert [list(finding) for finding in found] == [["cause", "evidence", "remedy"]]
    assert [finding["cause"] for finding in run.status()["findings"]] == [found[0]["cause"]]
    assert "The reward is always 0" in CliRunner().invoke(app, ["status", str(run.path)]).stdout
    assert "<td>The reward is always 0" in write_report([str(run.path)]).read_text()
    recorded = set().union(*metrics(run.path, "learner"))
    for name in ("explained_variance", "clip_fraction", "gradient_norm", "episode_length", "dormant_units"):
        assert name in recorded and name not in log
