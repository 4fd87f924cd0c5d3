"""IQL's maths against the paper, what it learns from logs, and fine-tuning from there."""

import tomllib

import gymnasium
import minari
import numpy as np
import pytest
import torch
from harness import build_algorithm, metrics

import repertory
from learner.update import TrainingContext
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory._launch.defaults import read_new_settings
from repertory._launch.suiting import suited_to_environment
from repertory.algorithms.iql import OWN_STEP, expectile_loss

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
SMALL = {"algorithm.hidden": [16], "algorithm.critic_hidden": [32], "learner.batch_size": 64}
SMALL |= {"algorithm.expectile": 0.8}
SMALL |= {"learner.learning_rate": {"start": 0.01, "end": 0}, "algorithm.target_rate": 0.2, "algorithm.n_step": 1}


class Gates(gymnasium.Env):
    """Two gates in a row. Only going right at both pays, and going left ends the episode."""

    observation_space = gymnasium.spaces.Box(0, 2, (1,))

    def __init__(self, continuous=False):
        self.action_space = gymnasium.spaces.Box(-2, 2, (1,)) if continuous else gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.passed = 0
        return np.float32([0]), {}

    def step(self, action):
        right = bool(np.ravel(action)[0] > 0)
        self.passed += right
        return np.float32([self.passed]), 100.0 * (self.passed == 2), self.passed == 2 or not right, False, {}


def logs(tmp_path, monkeypatch, continuous):
    """A player who goes right at only three gates in ten."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    env, random, episodes = Gates(continuous), np.random.default_rng(0), []
    for _ in range(120):
        observations, actions, rewards, ended = [env.reset()[0]], [], [], False
        while not ended:
            right = int(random.random() < 0.3)
            actions.append([random.normal(2 * right - 1, 0.1)] if continuous else right)
            observation, reward, ended, _, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        episodes.append({"observations": observations, "actions": actions, "rewards": rewards, "terminated": True})
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    repertory.create_dataset("gates-v0", episodes, **spaces)
    return {"dataset": "gates-v0", "serial": True}


def test_the_expectile_of_a_coin_is_the_weight_of_its_better_side():
    guesses = torch.linspace(0, 1, 101)
    losses = expectile_loss(torch.tensor([[0.0], [1.0]]) - guesses, 0.8).mean(0)
    assert guesses[losses.argmin()] == pytest.approx(0.8)


def test_targets_come_from_the_lower_target_critic_and_the_next_states_value():
    plain = {"algorithm.normalize_rewards": False, "algorithm.gamma": 0.5, "algorithm.advantage_weight": 2}
    algorithm = build_algorithm(read_settings("iql", SMALL | plain | {"env.id": "Pendulum-v1"}))
    networks = algorithm.networks()
    (job,) = algorithm.jobs(networks).values()
    for head, value in zip([*job.target.heads, networks["value"].head], (20, 8, 6), strict=True):
        head.weight.data.zero_()
        head.bias.data.fill_(value)
    data = {"observation": torch.zeros(2, 2, 1, 3), "action": torch.zeros(2, 1), "reward": torch.ones(2, 1)}
    data |= {"discount": torch.tensor([[1.0], [0.0]]), "last": torch.zeros(2, 1, dtype=torch.bool)}
    data["logged"] = torch.ones(2, dtype=torch.bool)
    found = job.targets(data, TrainingContext(algorithm.run.learner, torch.device("cpu")))
    assert (found["value_target"].tolist(), found["critic_target"].tolist()) == ([8, 8], [4, 1])
    assert found["weight"].tolist() == pytest.approx([np.exp(2)] * 2)


@pytest.mark.parametrize("steepness", [1e-6, 1e3])
def test_the_imitated_action_lies_half_a_deviation_up_the_critics_slope_and_within_the_bounds(steepness):
    algorithm = build_algorithm(read_settings("iql", SMALL | {"env.id": "Pendulum-v1"}))
    networks = algorithm.networks()
    (job,) = algorithm.jobs(networks).values()
    job.target = lambda observation, action: -steepness * (action - 0.6).square().expand(-1, 2)
    for parameter in networks["actor"].head.parameters():  # a standard deviation of 1
        parameter.data.zero_()
    data = {"observation": torch.zeros(3, 2, 1, 3), "action": torch.tensor([[-0.2], [0.9], [0.55]])}
    data |= {"reward": torch.ones(3, 1), "discount": torch.ones(3, 1), "last": torch.zeros(3, 1, dtype=torch.bool)}
    context = TrainingContext(algorithm.run.learner, torch.device("cpu"))
    found = context.compute(job.targets, data | {"logged": torch.tensor([True, False, True])})
    assert found["imitated"].flatten().tolist() == pytest.approx([-0.2 + 0.5, 0.9 - 0.5 * OWN_STEP, 1])


@pytest.mark.parametrize("continuous", [False, True], ids=["discrete", "continuous"])
def test_it_beats_the_logs_that_cloning_only_copies_and_fine_tuning_starts_there(tmp_path, monkeypatch, continuous):
    options = logs(tmp_path, monkeypatch, continuous)
    env = lambda: Gates(continuous)  # noqa: E731
    clone = repertory.train("bc", out=tmp_path / "bc", settings={"stop.updates": 60}, **options)
    run = repertory.train("iql", out=tmp_path / "iql", settings=SMALL | {"stop.updates": 200}, **options)
    assert [repertory.evaluate(one, 2, env=env)["mean_return"] for one in (clone, run)] == [0, 100]
    paid = np.mean([one.rewards[1] > 0 for one in minari.load_dataset("gates-v0") if len(one.rewards) == 2])
    assert repertory.load(run).value([1]) == pytest.approx(100 * 0.8 * paid / (0.8 * paid + 0.2 * (1 - paid)), rel=0.2)

    settings = {"stop.steps": 200, "evaluation.every": 40, "evaluation.episodes": 2, "replay.min_size": 20}
    settings |= {"learner.batch_size": 32, "replay.samples_per_insert": 16, "actors.environments": 1}
    tuned = repertory.train("iql", env=env, actors=1, init_from=run, out=tmp_path / "on", settings=settings, **options)
    assert tuned.status()["updates"] > 50
    assert {row["mean_return"] for row in metrics(tuned.path, "evaluation")} == {100}
    if continuous:
        first = settings | {"stop.steps": 40, "evaluation.episodes": 0}
        sac = repertory.train("sac", env=env, init_from=run, out=tmp_path / "sac", settings=first, **options)
        assert repertory.load(sac, 0).act([1]) == pytest.approx(repertory.load(run, sample=False).act([1]))


def test_fine_tuning_that_ends_before_its_first_evaluation_still_keeps_the_better_start(tmp_path, monkeypatch):
    options = logs(tmp_path, monkeypatch, True)
    run = repertory.train("iql", out=tmp_path / "iql", settings=SMALL | {"stop.updates": 200}, **options)
    settings = {"stop.updates": 4, "evaluation.episodes": 300, "evaluation.full_episodes": 300, "replay.min_size": 1}
    env = lambda: Gates(True)  # noqa: E731
    tuned = repertory.train("sac-efficient", env=env, init_from=run, out=tmp_path / "on", settings=settings, **options)
    log = (tuned.path / "learner.log").read_text()
    assert "Evaluation after 0 updates: 100.0" in log.partition("Evaluating the final weights")[2]
    assert repertory.evaluate(tuned, 2, env=env, checkpoint="best")["mean_return"] == 100


@pytest.mark.parametrize(("given", "rate"), [({}, 1e-4), ({"learner.learning_rate.start": 0.01}, 0.01)])
def test_a_resume_that_adds_actors_fine_tunes_at_the_lower_rate_unless_one_is_given(tmp_path, monkeypatch, given, rate):
    options = logs(tmp_path, monkeypatch, True)
    env = lambda: Gates(True)  # noqa: E731
    settings = SMALL | {"stop.updates": 20, "replay.min_size": 20, "evaluation.episodes": 0}
    run = repertory.train("iql", env=env, out=tmp_path / "iql", settings=settings, **options)
    repertory.resume(run, env=env, actors=1, settings={"stop.updates": 40, **given}, serial=True)
    assert run.status()["env_steps"] > 0
    assert tomllib.loads((run.path / "config.toml").read_text())["learner"]["learning_rate"]["start"] == rate


@pytest.mark.parametrize(("steps", "gamma", "rate"), [(2, 0.95, 0.05), (400, 0.995, 0.17), (4000, 0.999, 0.5)])
def test_its_horizon_is_half_a_logged_episode_within_limits(tmp_path, monkeypatch, steps, gamma, rate):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = Gates()
    episode = {"observations": np.ones(steps + 1), "actions": [0] * steps, "rewards": [1] * steps, "terminated": True}
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    repertory.create_dataset("long-v0", [episode] * 2, **spaces)
    changes = {"replay.dataset": "long-v0"}
    experiment = build_experiment(read_new_settings("iql", changes)[0])
    chosen = suited_to_environment(experiment, "iql", changes).experiment.run.algorithm
    assert (chosen["gamma"], chosen["target_rate"]) == (gamma, rate)


def test_without_a_data_set_or_actors_it_is_refused(tmp_path):
    with pytest.raises(repertory.InputError, match="iql learns from a data set"):
        repertory.train("iql", env="CartPole-v1", out=tmp_path / "a", serial=True)
