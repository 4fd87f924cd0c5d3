"""The presets for few steps: their maths, and when a run gets them."""

import pytest
import torch
from harness import build_algorithm
from torch import nn

from learner.update import TrainingContext
from protocol.tables import Batch
from repertory._launch import choices, suiting
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory._launch.defaults import read_new_settings
from repertory._launch.suiting import suited_to_environment
from repertory.algorithms.sac_efficient import FULL, TwinBatchNorm

PLAIN = {"algorithm.hidden": [8], "algorithm.gamma": 0.5, "algorithm.normalize_rewards": False}


def job_of(preset, changes):
    torch.manual_seed(0)
    algorithm = build_algorithm(read_settings(preset, PLAIN | changes))
    (job,) = algorithm.jobs(algorithm.networks()).values()
    return job, TrainingContext(algorithm.run.learner, torch.device("cpu"))


def critics():
    changes = {"env.id": "Pendulum-v1", "algorithm.critic_hidden": [8, 8], "algorithm.n_step": 1}
    return job_of("sac-efficient", changes | {"algorithm.initial_temperature": 1e-9})


def pendulum_rows(reward, discount):
    rows = {"observation": torch.randn(16, 2, 1, 3), "action": torch.rand(16, 1), "last": torch.zeros(16, 1).bool()}
    return rows | {"reward": torch.full((16, 1), reward), "discount": torch.full((16, 1), discount)}


def test_each_critics_batch_norm_is_torchs_and_changes_no_buffer():
    norm, values = TwinBatchNorm(3), 5 + 2 * torch.randn(2, 50, 3)
    before = norm.moments.clone()
    normalized, _ = norm(values, by_batch=True)
    torch.testing.assert_close(normalized, torch.stack([nn.BatchNorm1d(3)(own) for own in values]))
    assert norm.moments.equal(before)


@pytest.mark.parametrize(("discount", "atom"), [(1.0, 65), (0.0, 60)], ids=["goes on", "terminated"])
def test_the_target_is_the_distribution_of_the_target_critic_with_the_lower_mean(discount, atom):
    """Atoms lie 0.1 apart, with 0 at number 50. A reward of 1 is followed by half of the lower of 3 and 1."""
    job, context = critics()
    for head, certain in zip(job.target.heads, (80, 60), strict=True):
        head.weight.zero_()
        head.bias.copy_(100 * torch.eye(101)[certain])
    job.critic_loss(pendulum_rows(1.0, discount), context.clock).total.backward()
    for head in job.critic.heads:  # the gradient of a cross-entropy is the prediction less the target
        assert (head.bias.grad < -1e-3).nonzero().tolist() == [[atom]]


def test_an_update_keeps_unit_norms_tracks_statistics_and_makes_room_for_a_large_reward():
    job, context = critics()
    context.run(job, {"steps": Batch(pendulum_rows(400.0, 0.0), {}, torch.ones(16), None, 16)})
    for layer in job.critic.modules():
        if isinstance(layer, nn.Linear):
            torch.testing.assert_close(layer.weight.norm(dim=1), torch.ones(layer.out_features))
    assert job.critic.support[-1] == pytest.approx(400 / FULL)
    assert not any(norm.moments.equal(TwinBatchNorm(norm.weight.shape[-1]).moments) for norm in job.critic.norms)


def launched(monkeypatch, seconds, changes, preset=None, serial=False):
    monkeypatch.setattr(suiting, "measured_step_seconds", lambda experiment: seconds)
    experiment = build_experiment(read_new_settings(preset, changes)[0])
    experiment, lines, _ = suited_to_environment(experiment, preset, changes, serial)
    return experiment.run, "\n".join(lines)


@pytest.mark.parametrize(
    ("seconds", "changes", "name"),
    [
        (0.05, {"env.id": "Pendulum-v1"}, "sac-efficient"),
        (0.05, {"env.id": "Taxi-v4"}, "dqn-efficient"),
        (0.005, {"env.id": "Pendulum-v1"}, "ppo"),
        (0.05, {"env.id": "Pendulum-v1", "algorithm.epochs": 2}, "ppo"),
        (0.05, {"env.id": "Pendulum-v1", "env.wrappers": ["ClipAction"]}, "ppo"),
        (0.05, {"env.id": "spaces_lab:Mixed"}, "ppo"),
    ],
)
def test_slow_steps_choose_an_efficient_preset_where_one_fits(monkeypatch, seconds, changes, name):
    run, log = launched(monkeypatch, seconds, changes)
    assert run.algorithm["name"] == name
    assert log.count("this run uses `") == log.count(f"this run uses `{name}`") == 1


@pytest.mark.parametrize(("env", "name"), [("Pendulum-v1", "sac-efficient"), ("Taxi-v4", "dqn-efficient")])
def test_a_small_budget_of_slow_steps_is_mostly_spent_after_the_first_update(monkeypatch, env, name):
    changes = {"env.id": env, "stop.steps": 800}
    run, log = launched(monkeypatch, 0.03, changes)
    assert (run.algorithm["name"], run.replay.min_size) == (name, 200)
    assert "replay.min_size = 200" in log
    run, _ = launched(monkeypatch, 0.03, changes | {"actors.count": 8}, "ppo")
    assert run.learner.batch_size * run.algorithm["unroll_length"] <= 200


def test_a_serial_run_is_only_advised(monkeypatch):
    run, log = launched(monkeypatch, 0.05, {"env.id": "Pendulum-v1", "stop.steps": 9000}, serial=True)
    assert run.algorithm["name"] == "ppo" and "`sac-efficient` needs fewer" in log


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_the_learner_fills_the_time_of_a_slow_step_with_updates(monkeypatch, env):
    run, _ = launched(monkeypatch, 1.0, {"env.id": env})
    assert run.replay.samples_per_insert == 8 * run.learner.batch_size


@pytest.mark.parametrize(("device", "width", "updates"), [("auto", 512, 2), ("cpu", 128, 1)])
def test_a_gpu_gets_the_published_size(monkeypatch, device, width, updates):
    monkeypatch.setattr(choices, "count_gpus", lambda: 1)
    run, _ = launched(monkeypatch, 0.0, {"env.id": "Pendulum-v1", "learner.device": device}, "sac-efficient")
    assert (run.algorithm["critic_hidden"][0], run.replay.samples_per_insert / run.learner.batch_size) == (
        width,
        updates,
    )
