"""The launch gives PPO memory where the environment needs it, and only there."""

import pytest

import repertory
from repertory._launch.build import build_experiment
from repertory._launch.defaults import read_new_settings, suited_to_environment


def chosen(changes):
    experiment = build_experiment(read_new_settings(None, changes)[0])
    run = suited_to_environment(experiment, None, changes, serial=True)[0].run
    return run.env.history, run.algorithm["lstm"]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "FrozenLake-v1"])
def test_an_environment_that_shows_its_state_gets_no_memory(env):
    assert chosen({"env.id": env}) == (1, "auto")


@pytest.mark.parametrize(
    ("changes", "memory"),
    [
        ({"env.id": "forgetful:positions_only"}, (4, "auto")),
        ({"env.id": "forgetful:positions_only", "env.kwargs.unit": 1e-9}, (4, "auto")),
        ({"env.id": "forgetful:Echo", "env.kwargs.delay": 6}, (8, "auto")),
        ({"env.id": "forgetful:Echo", "env.kwargs.delay": 1000}, (1, 64)),
        ({"env.id": "forgetful:positions_only", "env.history": 1}, (1, "auto")),
        ({"env.id": "forgetful:positions_only", "algorithm.lstm": 0}, (1, 0)),
    ],
)
def test_one_that_hides_it_gets_the_least_memory_that_shows_it_unless_its_user_has_chosen(changes, memory):
    assert chosen(changes) == memory


@pytest.mark.slow
def test_a_delayed_echo_is_learned_with_only_its_name_and_a_warm_start_keeps_the_stack(tmp_path):
    settings = {"stop.steps": 40_000, "evaluation.episodes": 0, "learner.compile": False}
    run = repertory.train(env="forgetful:Echo", out=tmp_path, settings=settings, serial=True)
    assert "so this run uses env.history = 4" in (tmp_path / "learner.log").read_text()
    assert repertory.evaluate(run)["mean_return"] > 0.9
    assert chosen({"env.id": "forgetful:Echo", "learner.init_from": str(tmp_path)}) == (4, "auto")
