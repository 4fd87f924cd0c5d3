"""A score is of the agent that was trained, and of whole episodes, all of them."""

import shutil
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import repertory
from actors.environments.vector import Environments
from actors.evaluation.play import alone, finish, play
from actors.evaluation.scoring import challenge
from actors.evaluation.single_agent import Episodes
from protocol.formats.checkpoint import Checkpoint, Counters
from protocol.interfaces.policy import Decision
from protocol.messages import WeightsInfo
from protocol.settings import EnvSettings, EvaluationSettings
from repertory._commands.export import export
from repertory.networks.inference import onnxruntime  # imported there with its telemetry off

SMALL = {"algorithm.hidden": [8], "actors.count": 1, "learner.device": "cpu"}


class Corridor(gymnasium.Env):
    """Its cells look alike, and the second swaps left and right. So any fixed action stays inside for ever."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cell = self.steps = 0
        return 0, {}

    def step(self, action):
        self.cell = max(0, self.cell + (1 if bool(action) != (self.cell == 1) else -1))
        self.steps += 1
        return 0, -1.0, self.cell == 3, self.steps == 100, {}


class Endless(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, pay=0.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.pay, False, False, {}


class Fragile(Endless):
    """Ten steps cost 1 each. Every fourth episode raises at its second step."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        Fragile.episodes += 1
        self.steps, self.breaks = 0, Fragile.episodes % 4 == 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        if self.breaks and self.steps == 2:
            raise ZeroDivisionError("the robot fell")
        return 0, -1.0, self.steps == 10, False, {}


gymnasium.register("HonestEndless-v0", Endless)


class Still:
    def act(self, situation, progress):
        return Decision(np.zeros(len(situation.first), np.int64))


def played(kwargs, usual_length=None):
    environments = Environments(EnvSettings(id="HonestEndless-v0", kwargs=kwargs), 1)
    arena = Episodes(environments, EvaluationSettings())
    arena.usual_length = usual_length or arena.usual_length
    results = finish(play(arena, [Still()], alone(1), np.random.SeedSequence(0)))
    return results.lengths[0], results.cut_off


@pytest.mark.parametrize("name", ["ppo", "impala"])
def test_where_only_sampling_finds_the_way_the_score_eval_load_and_the_export_all_sample(name, tmp_path):
    run = repertory.train(name, env=Corridor, out=tmp_path / "run", serial=True, settings=SMALL | {"stop.updates": 2})
    row = run.metrics("evaluation")[-1]
    assert (row["sampled"], row["greedy_return"], row["mean_return"]) == (1, -100, row["sampled_return"])
    assert repertory.evaluate(run, 16)["mean_return"] > -40
    assert repertory.evaluate(run, 16, sample=False)["mean_return"] == -100
    for sample, actions in ((None, {0, 1}), (False, {repertory.load(run, sample=False).act(0)})):
        assert set(repertory.load(run, sample=sample).act_batch([0] * 100)) == actions
        list(export(run.path, None, tmp_path / "policy.onnx", None, sample))
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        assert set(session.run(["action"], {"observation": np.ones((100, 1), np.float32)})[0]) == actions


def test_an_episode_is_played_to_a_declared_limit_above_that_of_endless_ones(monkeypatch):
    monkeypatch.setattr("protocol.settings.ENDLESS_STEPS", 50)
    assert played({"max_episode_steps": 80}) == (80, 0)
    assert played({}) == (50, 1)


def test_only_an_episode_that_earns_nothing_for_far_longer_than_training_ones_last_is_stuck(monkeypatch):
    monkeypatch.setattr("actors.evaluation.single_agent.STUCK_STEPS", 20)
    limit = {"max_episode_steps": 100}
    assert played(limit, lambda: 3) == (40, 1)
    assert played(limit, lambda: np.inf) == played(limit) == played(limit | {"pay": 1.0}, lambda: 3) == (100, 0)


def test_episodes_in_which_the_environment_raised_are_counted_never_pay_and_are_logged(tmp_path, monkeypatch):
    monkeypatch.setattr("actors.environments.copies.HEALTHY_STEPS", 0)
    run = repertory.train("ppo", env=Fragile, out=tmp_path, serial=True, settings=SMALL | {"stop.updates": 1})
    log = (tmp_path / "learner.log").read_text()
    assert "the environment has raised in" in log
    assert "ZeroDivisionError: the robot fell" in log
    Fragile.episodes = 0
    result = repertory.evaluate(run, 16)
    assert (result["episodes"], result["errors"], result["mean_return"]) == (16, 4, -10)


@pytest.mark.parametrize(
    ("gap", "env_steps", "rounds"), [(5, 10**6, 1), (0, 10**6, 1), (1e-3, 10**6, 10), (1e-3, 500, 3)]
)
def test_a_challenge_plays_both_sides_on_the_same_seeds_until_it_is_settled_or_its_share_is_spent(
    gap, env_steps, rounds
):
    networks, heartbeat = nn.Linear(1, 1, bias=False), SimpleNamespace(work=0)
    nn.init.constant_(networks.weight, gap)
    best = Checkpoint(Counters(WeightsInfo()), {"weight": torch.zeros(1, 1)})

    def rematch(earlier, episodes, seed):
        heartbeat.work += episodes
        yield False
        skill = networks.weight.item()
        own_noise = np.resize([1, -1], episodes) * (skill > 0)
        return skill + own_noise + np.random.default_rng(seed).normal(0, 100, episodes)

    work = challenge(rematch, networks, best, EvaluationSettings(), env_steps, heartbeat, np.random.default_rng(0))
    verdict = finish(work)
    assert (verdict.episodes, verdict.challenger - verdict.holder) == (10 * rounds, pytest.approx(gap, abs=1e-6))
    assert networks.weight.item() == pytest.approx(gap)


class Lottery(Endless):
    """Ten steps, each of which pays 1 if its action differs from the last. The end brings a prize or a fine of 12."""

    def reset(self, *, seed=None, options=None):
        super(Endless, self).reset(seed=seed)
        self.actions = []
        return 0, {}

    def step(self, action):
        self.actions.append(int(action))
        ended = len(self.actions) == 10
        prizes = self.np_random.choice([-12.0, 12.0], 11)
        return 0, len(set(self.actions[-2:])) - 1 + ended * prizes[sum(self.actions) % 10], ended, False, {}


def test_a_lead_of_sampling_that_ten_episodes_cannot_prove_is_played_out(tmp_path):
    """Sampling gains 4.5, which is 0.8 standard errors of ten episodes and 2.6 of a hundred."""
    settings = SMALL | {"stop.steps": 40_000, "evaluation.every": 2000, "evaluation.share": 1}
    settings |= {"learner.learning_rate": 1e-9, "algorithm.lstm": 0, "env.history": 1}
    run = repertory.train("ppo", env=Lottery, out=tmp_path, serial=True, settings=settings)
    led = [row["sampled"] for row in run.metrics("evaluation") if row["sampled_return"] > row["greedy_return"]]
    assert len(led) > 10 and np.mean(led) > 0.6


def test_self_play_loads_its_least_exploitable_weights(tmp_path):
    settings = SMALL | {"stop.updates": 20, "evaluation.episodes": 2}
    run = repertory.train(env="openspiel:kuhn_poker", out=tmp_path, serial=True, settings=settings)
    shutil.copy(tmp_path / "checkpoints/step-0", tmp_path / "checkpoints/latest")  # as if training had gone astray
    least = min(row["exploitability"] for row in run.metrics("evaluation"))
    assert repertory.evaluate(run, 2)["exploitability"] == least
    assert repertory.evaluate(run, 2, checkpoint="latest")["exploitability"] > least


def test_each_task_is_played_in_its_own_better_way_which_a_finished_checkpoint_keeps(tmp_path):
    settings = SMALL | {"stop.updates": 1, "evaluation.max_steps": 100}
    run = repertory.train("ppo", env=[Corridor, Endless], out=tmp_path, serial=True, settings=settings)
    assert [task["sampled"] for task in repertory.evaluate(run, 2)["tasks"].values()] == [1, 0]
    repertory.resume(run, serial=True, settings={"stop.updates": 2, "evaluation.max_steps": 1})  # no way out now
    assert [task["sampled"] for task in repertory.evaluate(run, 2)["tasks"].values()] == [0, 0]
    assert [task["sampled"] for task in repertory.evaluate(run, 2, checkpoint="finished-1")["tasks"].values()] == [1, 0]


class Dial(Endless):
    action_space = spaces.Box(1.7e9, 1.7e9 + 4, (1,), np.float64)


def test_the_export_keeps_a_narrow_action_far_from_zero(tmp_path):
    settings = SMALL | {"stop.updates": 1, "evaluation.episodes": 0}
    run = repertory.train("ppo", env=Dial, out=tmp_path / "run", serial=True, settings=settings)
    list(export(run.path, None, tmp_path / "policy.onnx", None))
    (action,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], {"observation": [[1.0]]})
    assert action[0] - 1.7e9 == pytest.approx(repertory.load(run).act(0) - 1.7e9, abs=1e-4)
