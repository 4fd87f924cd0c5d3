"""PPO's maths against the papers, and what it learns."""

import numpy as np
import pytest
import torch
from harness import Stage, build_algorithm, experiment_of, turns
from hypothesis import given
from hypothesis import strategies as st

import repertory
from actors.actor import Actor
from learner.update import TrainingContext
from repertory._launch.defaults import read_new_settings
from repertory.algorithms.ppo import PopArt, clipped_surrogate, generalised_advantages

SMALL = {
    "algorithm.hidden": [16],
    "algorithm.unroll_length": 8,
    "actors.count": 1,
    "actors.environments": 8,
    "learner.batch_size": 8,
    "learner.device": "cpu",
    "evaluation.episodes": 0,
}


def advantages(value, reward, discount, played, lambda_):
    columns = (torch.tensor([column], dtype=torch.float64) for column in (value, reward, discount, played))
    return generalised_advantages(*columns, lambda_)[0].tolist()


@given(st.integers(0, 2**32), st.integers(1, 12), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_td_errors(seed, steps, lambda_):
    random, gamma = np.random.default_rng(seed), 0.9
    value, reward = random.normal(size=steps + 1), random.normal(size=steps)
    td_error = reward + gamma * value[1:] - value[:-1]
    expected = [sum((gamma * lambda_) ** k * td_error[t + k] for k in range(steps - t)) for t in range(steps)]
    assert advantages(value.tolist(), reward.tolist(), [gamma] * steps, [1] * steps, lambda_) == pytest.approx(expected)


@pytest.mark.parametrize(("discount", "first"), [(0.9, 10), (0, 1)], ids=["truncated", "terminated"])
def test_an_episodes_end_bootstraps_only_from_its_own_final_observation(discount, first):
    """Rows: the last step, the `last` row of value 10, and a step of the next episode that pays 100."""
    assert advantages([0, 10, -100, 0], [1, 0, 100], [discount, 0, 0.9], [1, 0, 1], 1) == pytest.approx([first, 0, 200])


def test_the_clip_removes_only_the_gain_from_moving_further():
    ratio, advantage = torch.tensor([2, 2, 0.5, 0.5, 1.1]), torch.tensor([1.0, -1, 1, -1, 1])
    assert clipped_surrogate(ratio, advantage, 0.25).tolist() == pytest.approx([1.25, -2, 0.5, -0.8, 1.1])


def test_popart_takes_the_first_statistics_whole_and_then_keeps_its_values():
    head, features = PopArt(3), torch.randn(5, 3)
    head.update(*torch.tensor([1e4, 400], dtype=torch.float64))
    assert (head.mean.item(), head.std.item()) == pytest.approx((1e4, 20))
    before = head.mean + head.std * head(features)
    head.update(*torch.tensor([2e4, 100], dtype=torch.float64))
    assert head.mean.item() == pytest.approx(1e4 + 1e4 / 1.95)
    assert torch.allclose(head.mean + head.std * head(features), before)


@pytest.mark.parametrize("lstm", [0, 5])
@pytest.mark.parametrize("env", ["games:Masked-v0", "Pendulum-v1", "Repertory/Recall-v0"])
def test_the_learner_gives_each_action_the_probability_that_its_actor_did(env, lstm, tmp_path):
    """So masks, episode starts and the LSTM's stored state all reach the loss as they reached the policy."""
    changes = {"env.id": env, "env.history": 2, "algorithm.lstm": lstm, "algorithm.normalize_observations": False}
    changes |= {"learner.learning_rate": 0, "algorithm.minibatches": 1}
    algorithm = build_algorithm(read_new_settings("ppo", SMALL | changes)[0])
    algorithm.max_lag = None  # there is no learner to admit unrolls
    stage, networks = Stage(tmp_path, experiment_of(algorithm)), algorithm.networks()
    for parameter in networks.parameters():
        parameter.data.normal_(std=0.5)
    stage.publish(networks)
    turns(40, Actor(stage.experiment, stage.role_context()))
    (job,) = algorithm.jobs(networks).values()
    context = TrainingContext(algorithm.run.learner, torch.device("cpu"), mixed_precision=algorithm.mixed_precision)
    for _ in range(2):  # the second batch starts in mid-episode
        assert context.run(job, stage.batches(job)).metrics["kl"].item() == pytest.approx(0, abs=1e-6)
    stage.server.close()


def test_the_entropy_bonus_raises_the_noise_as_far_as_its_start_and_no_further(tmp_path):
    changes = {"env.id": "Pendulum-v1", "algorithm.continuous_entropy_bonus": 100, "learner.learning_rate": 0.01}
    algorithm = build_algorithm(read_new_settings("ppo", SMALL | changes | {"algorithm.initial_std": 0.5})[0])
    algorithm.max_lag = None
    stage, networks = Stage(tmp_path, experiment_of(algorithm)), algorithm.networks()
    log_std = networks["network"].head.log_std
    log_std.data -= 1
    stage.publish(networks)
    turns(20, Actor(stage.experiment, stage.role_context()))
    (job,) = algorithm.jobs(networks).values()
    context, batches = TrainingContext(algorithm.run.learner, torch.device("cpu")), stage.batches(job)
    for _ in range(8):  # 256 steps, of which 100 bring it back
        context.run(job, batches)
    stage.server.close()
    assert log_std.exp().item() == pytest.approx(0.5, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(("lstm", "low", "high"), [(32, 0.95, 1), (0, 0, 0.45)])
def test_it_recalls_a_cue_only_with_its_lstm(lstm, low, high, tmp_path):
    changes = {"env.kwargs.delay": 2, "algorithm.lstm": lstm, "algorithm.unroll_length": 16, "algorithm.minibatches": 2}
    changes |= {"stop.updates": 40, "evaluation.episodes": 0, "learner.learning_rate": 5e-3}
    run = repertory.train("ppo", env="Repertory/Recall-v0", out=tmp_path, settings=changes, serial=True)
    assert low <= repertory.evaluate(run)["mean_return"] <= high


@pytest.mark.slow
@pytest.mark.parametrize(("novelty", "score"), [("auto", 1), (False, 0)])
def test_it_finds_a_far_reward_only_by_novelty_and_the_log_says_so(novelty, score, tmp_path):
    changes = {"algorithm.novelty": novelty, "algorithm.unroll_length": 16, "algorithm.minibatches": 2}
    changes |= {
        "stop.updates": 70,
        "evaluation.episodes": 0,
        "learner.learning_rate": 3e-3,
        "learner.log_seconds": 0.01,
    }
    run = repertory.train("ppo", env="goals:Corridor", out=tmp_path, settings=changes, serial=True)
    assert repertory.evaluate(run, episodes=1)["mean_return"] == score
    assert (tmp_path / "learner.log").read_text().count("No reward has come yet") == score
