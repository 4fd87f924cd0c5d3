"""SAC's maths against the paper, and what it learns."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from harness import build_algorithm, metrics
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import repertory
from learner.update import TrainingContext
from protocol.tables import Batch
from repertory._launch.defaults import read_new_settings
from repertory.algorithms.sac import squashed_sample

SMALL = {"algorithm.hidden": [32], "algorithm.critic_hidden": [32, 32], "evaluation.episodes": 0}


def test_the_log_density_is_that_of_a_gaussian_through_tanh_and_stays_finite():
    torch.manual_seed(0)
    mean, log_std, noise = torch.randn(3, 50, 2, dtype=torch.float64) / 2
    action, log_density = squashed_sample(mean, log_std, noise)
    reference = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    assert torch.allclose(log_density, reference.log_prob(action).sum(-1))
    assert squashed_sample(torch.full((1, 1), 100.0), torch.zeros(1, 1), torch.zeros(1, 1))[1].isfinite()


@pytest.mark.parametrize(("final_discount", "bootstrap"), [(1.0, 0.25), (0.0, 0)], ids=["truncated", "terminated"])
def test_a_target_sums_the_rewards_and_bootstraps_from_the_lower_critics_soft_value(final_discount, bootstrap):
    changes = {"env.id": "Pendulum-v1", "algorithm.gamma": 0.5, "algorithm.normalize_rewards": False}
    algorithm = build_algorithm(read_new_settings("sac", SMALL | changes | {"algorithm.initial_temperature": 2})[0])
    networks = algorithm.networks()
    (job,), following = algorithm.jobs(networks).values(), torch.zeros(1, 1, 3)
    for head, value in zip(job.target.heads, (20, 8), strict=True):
        head.weight.zero_()
        head.bias.fill_(value)
    rows = {"reward": [2.0, 4, 0], "discount": [1, final_discount, 0], "last": [False, False, True]}
    torch.manual_seed(0)
    log_density = networks["actor"].sample(following)[1].item()
    torch.manual_seed(0)
    target = job.targets({name: torch.tensor([row]) for name, row in rows.items()}, following)
    assert target.item() == pytest.approx(4 + bootstrap * (8 - 2 * log_density))


def test_discrete_actions_are_refused_with_the_presets_that_take_them():
    with pytest.raises(repertory.InputError, match="Use `ppo` or `dqn`"):
        build_algorithm(read_new_settings("sac", {"env.id": "CartPole-v1"})[0])


class Aim(gymnasium.Env):
    """One step, which costs 1,000 times the squared distance from the action to twice the observation."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Box(-3, 3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        return self.shown, -1000 * float((action - 2 * self.shown)[0]) ** 2, True, False, {}


@pytest.mark.slow
def test_it_learns_a_task_with_large_rewards_and_lowers_its_entropy(tmp_path):
    changes = SMALL | {"replay.min_size": 300, "learner.batch_size": 64, "stop.updates": 1000}
    changes |= {"learner.learning_rate": 3e-3, "learner.precision": "float32", "learner.log_seconds": 0.1}
    run = repertory.train("sac", env=Aim, out=tmp_path, settings=changes, serial=True)
    assert repertory.evaluate(run, env=Aim)["mean_return"] > -50, "a constant action gets -1,333"
    assert [row["entropy"] for row in metrics(run, "learner") if "entropy" in row][-1] < -0.3


@pytest.mark.slow
def test_extra_entropy_holds_the_policy_between_the_target_and_uniform(tmp_path):
    changes = SMALL | {"replay.min_size": 300, "learner.batch_size": 64, "stop.updates": 1000}
    changes |= {"learner.learning_rate": 3e-3, "learner.precision": "float32", "learner.log_seconds": 0.1}
    changes |= {"algorithm.target_entropy": -2, "algorithm.extra_entropy": 0.75}
    run = repertory.train("sac", env=Aim, out=tmp_path / "a", settings=changes, serial=True)
    entropy = [row["entropy"] for row in metrics(run, "learner") if "entropy" in row][-1]
    assert entropy == pytest.approx(0.25 * -2 + 0.75 * math.log(2), abs=0.2)
    with pytest.raises(repertory.InputError, match="extra_entropy must stay below 1"):
        repertory.train("sac", env=Aim, out=tmp_path / "b", settings={"algorithm.extra_entropy": 1})


def test_each_task_of_several_loads_with_its_own_critic(tmp_path):
    tasks = ["Pendulum-v1", "MountainCarContinuous-v0"]
    changes = SMALL | {"replay.min_size": 20, "learner.batch_size": 8, "stop.updates": 2}
    run = repertory.train("sac", env=tasks, out=tmp_path, settings=changes, serial=True)
    for task, size in zip(tasks, (3, 2), strict=True):
        first, second = (repertory.load(run, task=task).value(np.zeros(size)) for _ in range(2))
        assert first == second  # which two newly initialised critics would not be


def trained_on_one_action(changes, updates, progress=0.0):
    """The policy's action before and after learning from unpaid steps, in which actors played 0.5 and logs -1."""
    torch.manual_seed(0)
    changes = SMALL | {"env.id": "Pendulum-v1", "algorithm.n_step": 1, "algorithm.muon": 0} | changes
    algorithm = build_algorithm(read_new_settings("sac", changes | {"learner.learning_rate": 0.01})[0])
    networks, context = algorithm.networks(), TrainingContext(algorithm.run.learner, torch.device("cpu"))
    (job,), context.progress = algorithm.jobs(networks).values(), progress
    data = {"observation": torch.zeros(8, 2, 1, 3), "action": torch.full((8, 1), 0.5), "last": torch.zeros(8, 1) > 0}
    data |= dict.fromkeys(("reward", "discount"), torch.zeros(8, 1))
    data["action"][:4] = -1
    batch = Batch(data=data, mask={}, probability=torch.ones(8), ids=np.arange(8) - 4, table_size=8)
    before = networks["actor"].mode(torch.zeros(1, 1, 3)).item()
    for _ in range(updates):
        context.run(job, {"steps": batch})
    return before, networks["actor"].mode(torch.zeros(1, 1, 3)).item()


@pytest.mark.parametrize(("updates", "progress", "moves"), [(10, 0, False), (11, 0, True), (1, 0.1, True)])
def test_the_policy_waits_for_its_delay_but_never_past_a_tenth_of_the_budget(updates, progress, moves):
    before, after = trained_on_one_action({"algorithm.policy_delay": 10}, updates, progress)
    assert (before != after) == moves


def test_the_policy_has_a_rate_of_its_own_and_imitation_draws_it_to_the_actors_actions():
    (before, whole), (_, tenth) = (trained_on_one_action({"algorithm.policy_rate": rate}, 1) for rate in (1, 0.1))
    assert tenth - before == pytest.approx((whole - before) / 10, rel=0.1)
    assert trained_on_one_action({"algorithm.imitation": 100}, 150)[1] == pytest.approx(0.5, abs=0.03)
