"""Whole runs with `--serial`: what they leave, how they end and resume, and what is refused at launch."""

import os
import shutil
import time

import gymnasium
import numpy as np
import pytest
import torch
from harness import SMALL, metrics, optimizer_steps, train_small
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import repertory
from actors.environments.vector import Environments
from deploy.placement import Placement
from protocol.formats.checkpoint import Checkpoint
from repertory import InputError
from repertory._api.loading import open_checkpoint
from repertory._api.run import Run
from repertory._launch.resume import prepare_resume


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("trained")).path


@pytest.fixture
def finished(trained_once, tmp_path):
    """A copy, in `tmp_path`, of a run that has reached its limit of 60 updates."""
    shutil.copytree(trained_once, tmp_path, dirs_exist_ok=True)
    return Run(tmp_path)


def latest(run):
    return Checkpoint.read(run / "checkpoints/latest")


def resume(path, changes=None, minutes=None):
    prepare_resume(path, changes or {}, minutes, time.monotonic()).supervise(Placement(serial=True))


@pytest.mark.slow
def test_two_serial_runs_with_one_seed_give_identical_weights(tmp_path):
    changes = {"stop.updates": 400, "algorithm.noisy": True, "algorithm.prioritized": True}
    # The second also logs and saves at other moments, as a slower machine would.
    timing = {"learner.checkpoint_seconds": 0.01, "learner.log_seconds": 0.01}
    a, b, c = (
        latest(train_small(tmp_path / name, changes | more, seed=seed, actors=2).path)
        for name, seed, more in (("a", 1, {}), ("b", 1, timing), ("c", 2, {}))
    )
    torch.testing.assert_close((a.networks, a.state), (b.networks, b.state), rtol=0, atol=0)
    assert not torch.equal(a.networks["q.head.weight"], c.networks["q.head.weight"])


@pytest.mark.parametrize(("preset", "env"), [("ppo-self-play", "openspiel:kuhn_poker"), ("impala", "CartPole-v1")])
def test_a_serial_run_learns_and_scores_the_same_however_often_its_roles_report(preset, env, tmp_path, monkeypatch):
    changes = {"stop.updates": 12, "actors.environments": 8, "learner.batch_size": 8, "evaluation.episodes": 2}
    runs = []
    for seconds in (0, 1000):
        monkeypatch.setattr("protocol.process.meters.HEARTBEAT_SECONDS", seconds)
        runs.append(repertory.train(preset, env=env, out=tmp_path / str(seconds), settings=changes, serial=True))
    torch.testing.assert_close(*(latest(run.path).networks for run in runs), rtol=0, atol=0)
    often, rarely = ([(row["env_steps"], row["mean_return"]) for row in metrics(run, "evaluation")] for run in runs)
    assert often == rarely != []


def test_a_serial_run_spends_no_system_calls_on_sleeps_of_no_length(tmp_path, monkeypatch):
    sleeps, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleeps.append(seconds) or sleep(seconds))
    train_small(tmp_path, {"evaluation.episodes": 1})
    assert 0 not in sleeps


def test_a_run_leaves_its_log_metrics_tensorboard_and_status(finished, tmp_path):
    status = finished.status()
    assert (status["state"], status["updates"]) == ("finished", 60)
    assert status["replay"][0]["tables"]["steps"]["inserted"] == status["env_steps"] > 100
    steps = [row["step"] for row in metrics(tmp_path, "evaluation")]
    assert (steps[0], steps[-1]) == (0, 60), "the untrained and the final weights"
    line = [line for line in (tmp_path / "learner.log").read_text().splitlines() if " update 60 | " in line][-1]
    for part in ("loss", "max_q", "epsilon", "return", "max return", "lr", "updates/s", "env steps/s", "lag"):
        assert f"| {part}" in line
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Scalars("learner/loss")[-1].value == pytest.approx(metrics(tmp_path, "learner")[-1]["loss"])
    assert [event.step for event in events.Scalars("evaluation/mean_return")] == steps


def test_the_weights_that_earn_the_score_end_the_run_and_become_latest(tmp_path):
    changes = {"env.id": "games:Masked-v0", "stop.score": 4, "stop.updates": 5000, "algorithm.gamma": 0.5}
    run = train_small(tmp_path, changes | {"learner.learning_rate": 1e-2, "algorithm.epsilon": 0.9})
    best, earned = Checkpoint.read(tmp_path / "checkpoints/best"), metrics(run, "evaluation")[-1]
    assert (earned["episodes"], earned["mean_return"], earned["step"]) == (100, 4, best.counters.updates)
    assert best.counters.updates < latest(tmp_path).counters.updates < 5000
    torch.testing.assert_close(latest(tmp_path).networks, best.networks, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"has reached stop\.score"):
        resume(tmp_path)
    earned_at = latest(tmp_path).counters.updates
    resume(tmp_path, {"stop.updates": earned_at + 200}, minutes=5)
    assert latest(tmp_path).counters.weights.updates == earned_at + 200


def test_a_moved_run_resumes_with_its_counters_and_replay(tmp_path):
    before = train_small(tmp_path / "a").status()
    moved = shutil.move(tmp_path / "a", tmp_path / "é b")
    with pytest.raises(InputError, match=r"has reached stop\.updates"):
        resume(moved)
    resume(moved, {"stop.updates": 70, "actors.count": 0, "replay.samples_per_insert": 0})
    after = Run(moved).status()
    assert (after["state"], after["updates"], after["env_steps"]) == ("finished", 70, before["env_steps"])
    assert optimizer_steps(moved / "checkpoints/latest", "q/adam") == 70
    assert after["replay"][0]["weights_version"] > before["replay"][0]["weights_version"]
    assert after["seconds"] > before["seconds"]


def test_a_resume_without_its_replay_is_an_error_not_a_fresh_start(finished, tmp_path):
    shutil.rmtree(tmp_path / "replay/tables/steps")
    with pytest.raises(InputError, match="replay/tables/steps is missing"):
        resume(tmp_path, minutes=1)


def test_more_minutes_lift_a_limit_that_is_reached(finished, tmp_path):
    seconds = finished.status()["seconds"]
    launch = prepare_resume(tmp_path, {}, 2, time.monotonic())
    os.close(launch.lock)
    assert (launch.experiment.run.stop.updates, launch.experiment.run.stop.minutes) == (0, seconds / 60 + 2)
    assert time.monotonic() - launch.origin >= seconds


def test_a_run_ends_when_its_minutes_are_up(tmp_path):
    status = train_small(tmp_path, {"stop.updates": 0}, minutes=0.02).status()
    assert (status["state"], status["progress"]) == ("finished", 1)
    assert status["seconds"] >= 1.2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env.id": "Acrobot-v1"}, "env.id cannot change"),
        ({"algorithm.hidden": [8]}, "does not fit"),
        ({"algorithm.target_period": 0}, "no place"),
        ({"env.id": "CartPole-v1", "replay.capcity": 5}, "Did you mean"),
    ],
)
def test_a_resume_that_cannot_work_is_refused_and_changes_nothing(finished, tmp_path, changes, cause):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=cause):
        resume(tmp_path, changes, minutes=1)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"replay.capacity": 50}, r"replay.min_size \(100\) is above replay.capacity \(50\)"),
        ({"replay.capacity": 5, "replay.min_size": 5}, "below one chunk"),
        ({"replay.max_bytes": 100}, "below one chunk"),
        ({"stop.steps": 100}, "could never start"),
        ({"stop.score": 1, "evaluation.episodes": 0}, "needs an evaluator"),
        ({"env.id": "games:Noise-v0", "replay.capacity": 2e9}, "replay would need 6.* TB of memory"),
        ({"env.id": "games:Noise-v0", "algorithm.convolutions": [[4, 49, 1]]}, "does not fit"),
        ({"learner.device": "cuda:99"}, "CUDA devices"),
        ({"learner.init_from": "nowhere"}, "nowhere"),
        ({"algorithm.name": "dqm"}, "Did you mean 'dqn'"),
        ({"algorithm.dobule": True}, "Did you mean 'algorithm.double'"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_before_its_folder_is_made(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        train_small(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


def test_out_never_overwrites(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        train_small(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_runs_config_trains_the_same_run_again(tmp_path):
    first = train_small(tmp_path / "a", seed=3)
    second = repertory.train(first.path / "config.toml", out=tmp_path / "b", serial=True)
    torch.testing.assert_close(latest(second.path).networks, latest(first.path).networks, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("preset", "env"),
    [("rainbow-minatar", "MinAtar/Seaquest-v1"), ("apex-atari", "ALE/Pong-v5"), ("dqn-cartpole", "Taxi-v4")],
)
@pytest.mark.slow
def test_each_preset_trains_and_its_agent_plays_the_plain_environment(tmp_path, preset, env):
    small = {key: value for key, value in SMALL.items() if not key.startswith("algorithm")}
    settings = small | {"stop.updates": 5, "evaluation.max_steps": 20, "replay.capacity": 10_000}
    run = repertory.train(preset, out=tmp_path, env=env, settings=settings, serial=True)
    assert metrics(run, "learner")[-1]["loss"] >= 0
    agent, plain = repertory.load(run), gymnasium.make(env)
    observation, info = plain.reset(seed=0)
    agent.reset()
    for _ in range(5):
        action = agent.act(observation, info.get("action_mask"))
        assert action in plain.action_space
        observation, *_, info = plain.step(action)


@pytest.mark.slow
def test_an_agent_plays_as_the_evaluator_does(tmp_path):
    run = train_small(tmp_path, {"env.history": 3, "stop.updates": 300})
    experiment, networks, _ = open_checkpoint(run.path, "best")
    algorithm = experiment.algorithm()
    policy = algorithm.policy(networks, None)
    agent, environments = repertory.load(run, checkpoint="best"), Environments(algorithm.run.env, 1)
    environments.reset(np.random.SeedSequence(0))
    for _ in range(300):
        situation = environments.situation
        if situation.first[0]:
            agent.reset()
        action = policy.act(situation, 1).action
        assert agent.act(situation.observation[0, -1]) == action[0]
        np.testing.assert_array_equal(agent._stack._stacks["observation"], situation.observation)
        environments.step(action)
    with pytest.raises(InputError, match=r"has shape \(3,\)"):
        agent.act([0, 0, 0])
    with pytest.raises(InputError, match="It has: latest, best, 0"):
        repertory.load(run, checkpoint=7)
