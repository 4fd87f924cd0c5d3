"""`eval --env` and `eval --set`: one checkpoint under other conditions."""

import json

import gymnasium
import pytest
from harness import ROOT, train_small
from spaces_lab import Cue
from typer.testing import CliRunner

import repertory
from repertory.cli import app

RELEASED = ROOT / "tests/fixtures/dqn-format-1"


class Generous(Cue):
    observation_space = gymnasium.spaces.Box(-5, 5, (2,))

    def __init__(self, wage=2.0):
        self.wage = wage

    def pay(self, action):
        return self.wage


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_small(tmp_path_factory.mktemp("run"), {"stop.updates": 2, "evaluation.episodes": 0}, env=Cue)


def test_another_environment_and_its_settings_are_played_and_the_run_stays_as_it_was(run):
    config = (run.path / "config.toml").read_text()
    assert repertory.evaluate(run, 3, env=Generous)["mean_return"] == 10
    assert repertory.evaluate(run, 3, env=Generous, settings={"env.kwargs.wage": 7})["mean_return"] == 35
    assert repertory.evaluate(run, 3, settings={"evaluation.max_steps": 2})["cut_off"] == 3
    assert repertory.evaluate(run, 3)["max_return"] <= 5
    assert (run.path / "config.toml").read_text() == config


def test_a_released_run_is_evaluated_under_other_conditions_by_the_command():
    arguments = ["eval", str(RELEASED), "--episodes=4", "--json", "--set=env.kwargs.max_episode_steps=3"]
    for other in ([], ["--env=CartPole-v0"], ["--set=env.id=CartPole-v0"]):
        assert json.loads(CliRunner().invoke(app, arguments + other).stdout)["mean_return"] == 3


def test_one_of_several_tasks_is_replaced():
    short = [lambda: gymnasium.make("CartPole-v1", max_episode_steps=2), "Pendulum-v1"]
    result = repertory.evaluate(ROOT / "tests/fixtures/impala-format-1", 1, env=short, task="CartPole-v1")
    assert result["mean_return"] == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env": "CartPole-v1"}, r"CartPole-v1 has other spaces .* observation is Box of float32 \[4\], not .* \[2\]"),
        ({"env": "MountainCar-v0"}, r"its action is Discrete\(3\), not Discrete\(2\)"),
        ({"env": "spaces_lab:Flattened"}, "it has observation/camera, observation/cue, not observation"),
        ({"env": "spaces_lab:LateMask"}, "action masks is 'info', not 'none'"),
        ({"env": "openspiel:tic_tac_toe"}, "only one of the two is a board game"),
        ({"settings": {"env.history": 2}}, "env.history cannot change"),
        ({"settings": {"learner.batch_size": 2}}, "learner.batch_size has no effect on eval"),
        ({"settings": {"evaluation.episodes": 2}}, "Use --episodes"),
    ],
)
def test_other_spaces_and_idle_settings_are_refused_by_name(run, options, cause):
    with pytest.raises(repertory.InputError, match=cause):
        repertory.evaluate(run, 1, **options)
