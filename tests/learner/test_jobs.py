"""What a job may rely on: its own optimizers, modules and step count, and schedules that start with its updates."""

import numpy as np
import pytest
import torch
from harness import train_small
from torch import nn
from user_algorithms import config_of

import repertory
from learner.checkpoints import JOB_STEPS, TRAINED_SECONDS, Checkpoints
from learner.loop import ScheduleClock
from learner.members.joint import JointJob
from learner.update import TrainingContext
from protocol.formats.checkpoint import Checkpoint
from protocol.interfaces.job import Outcome, Read
from protocol.settings import LearnerSettings, Schedule, StopSettings
from protocol.tables import Batch
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory._launch.stored_run import open_run
from repertory.networks.optimizers import Adam

CPU = torch.device("cpu")
PLAIN = LearnerSettings(learning_rate=Schedule(start=1, end=1), max_grad_norm=0, precision="float32")


class Scalars:
    """A job of two numbers: the critic's loss moves it by `pull`, and the policy's loss is policy times critic."""

    def __init__(self, critic, policy, pull, trains_critic=True):
        self.critic, self.policy, self.pull, self.trains_critic = critic, policy, pull, trains_critic
        self.reads = {"t": Read("t", 1)}
        self.state = {"critic": torch.optim.SGD([critic]), "policy": torch.optim.SGD([policy])}

    def step(self, batches, context):
        if self.trains_critic:
            context.optimize(-self.pull * self.critic, self.state["critic"])
        context.optimize(-self.policy * self.critic, self.state["policy"])
        return Outcome({})


@pytest.mark.parametrize(("second_trains_critic", "expected"), [(True, [4, 5]), (False, [2, 2.5])])
def test_under_two_tasks_each_loss_trains_its_own_optimizer_and_sees_the_step_before(second_trains_critic, expected):
    """Both start at 1. If only one task trains the critic, the other's policy loss still sees it at 1."""
    critic, policy = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    joint = JointJob({"a": Scalars(critic, policy, 2), "b": Scalars(critic, policy, 4, second_trains_critic)})
    TrainingContext(PLAIN, CPU).run(joint, dict.fromkeys(joint.reads, Batch({}, {}, None, np.zeros(1), 1)))
    assert [critic.item(), policy.item()] == expected


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({}, 10),
        ({"learning_rate_scale": 3}, 30),
        ({"learning_rate": 0.5}, 5),
        ({"learning_rate": Schedule(start=4, end=0)}, 30),
        ({"max_grad_norm": 2}, 2),
    ],
)
def test_an_optimizer_gets_the_rate_and_clipping_that_it_asks_for_and_others_keep_the_runs(options, step):
    own, other = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    context = TrainingContext(PLAIN, CPU)
    context.progress = 0.25
    context.optimize(-10 * (own + other), torch.optim.SGD([{"params": [own], **options}]), torch.optim.SGD([other]))
    assert [own.item(), other.item()] == pytest.approx([step, 10])


def test_a_misspelt_option_of_an_optimizer_is_refused():
    with pytest.raises(repertory.InputError, match="Did you mean 'learning_rate'"):
        Adam([nn.Parameter(torch.zeros(()))], learning_rat=1)


def config(tmp_path, name):
    (tmp_path / "config.toml").write_text(config_of(name))
    return tmp_path / "config.toml"


def test_a_loss_job_follows_muon_and_adam_epsilon(tmp_path):
    changes = {"algorithm.muon": 1, "algorithm.adam_epsilon": 0.5}
    experiment = build_experiment(read_settings(config(tmp_path, "OneLoss"), changes))
    state = experiment.jobs(experiment.networks())["policy"].state
    assert [matrix.shape for matrix in state["muon"].param_groups[0]["params"]] == [(8, 4)]
    assert state["adam"]._epsilon == 0.5


def test_a_users_job_trains_in_float32_and_its_own_modules_are_warm_started(tmp_path):
    options = {"settings": {"stop.updates": 3, "stop.minutes": 60}, "serial": True}
    source = repertory.train(config(tmp_path, "Twice"), out=tmp_path / "a", **options)
    repertory.train(config(tmp_path, "Twice"), out=tmp_path / "b", init_from=source, seed=1, **options)
    theirs = Checkpoint.read(tmp_path / "a/checkpoints/latest").state
    ours = Checkpoint.read(tmp_path / "b/checkpoints/step-0").state
    assert torch.equal(ours["both/critic/weight"], theirs["both/critic/weight"])
    assert theirs[JOB_STEPS + "both"] == 3 and theirs[TRAINED_SECONDS] > 0
    assert "Learning on cpu, in float32" in (tmp_path / "a/learner.log").read_text()


def test_the_step_counts_of_a_released_checkpoint_of_two_jobs_come_from_their_optimizers(request):
    stored = open_run(request.config.rootpath / "tests/fixtures/mpv-format-1")
    experiment = build_experiment(stored.settings())
    networks = experiment.networks()
    context = TrainingContext(PLAIN, CPU)
    saved = stored.restorable(Checkpoint.read(stored.folder.checkpoint("latest")), experiment)
    Checkpoints(stored.folder, experiment.run, networks, experiment.jobs(networks), context).restore(saved)
    assert context.job_steps["small"] > context.job_steps["large"]
    assert context.job_steps.total() == saved.counters.updates
    assert context.trained_seconds == stored.folder.status().seconds


def test_schedules_in_minutes_start_at_the_first_update_and_pause_until_that_of_a_resume():
    clock = ScheduleClock(StopSettings(minutes=2), 0)
    assert clock.progress(20, 0, 0) == 0
    clock.start(20)
    assert [clock.progress(seconds, 0, 0) for seconds in (20, 45, 120)] == [0, 0.25, 1]
    resumed = ScheduleClock(StopSettings(minutes=2), clock.trained_seconds(45))
    assert resumed.progress(45, 0, 0) == 0.25
    resumed.start(70)
    assert [resumed.progress(seconds, 0, 0) for seconds in (95, 120)] == [pytest.approx(2 / 3), 1]


@pytest.mark.parametrize(("publish_every", "warnings"), [(10, 0), (1000, 1)])
def test_a_run_whose_actors_get_no_new_weights_is_warned(tmp_path, publish_every, warnings):
    train_small(tmp_path, {"learner.publish_every": publish_every, "evaluation.episodes": 0})
    assert (tmp_path / "learner.log").read_text().count("have had no new weights") == warnings


def test_the_wait_for_replay_to_fill_does_not_age_the_weights(tmp_path):
    settings = {"stop.updates": 0, "stop.steps": 3000, "replay.min_size": 2400, "replay.capacity": 3000}
    run = train_small(tmp_path, settings | {"learner.publish_every": 10, "evaluation.episodes": 0})
    assert run.status()["updates"] > 10
    assert "have had no new weights" not in (tmp_path / "learner.log").read_text()
