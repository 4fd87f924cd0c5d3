import time
from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
import torch
from harness import SMALL_IMPALA, metrics, turns
from hypothesis import given
from hypothesis import strategies as st

import repertory
from actors.actor import Actor
from deploy.placement import Placement
from learner.loop import Learner
from learner.update import TrainingContext
from protocol.tables import Batch
from repertory._api.evaluation import evaluate
from repertory._commands.check import rehearse
from repertory._launch.resume import prepare_resume
from repertory.algorithms.impala import pack_episodes
from repertory.networks.distributions import Categorical, Gaussian

PRESET = "impala-cartpole"
WHOLE = {"algorithm.whole_episodes": True, "replay.min_size": 20, "learner.batch_size": 60}
IMAGES = {"env": {"id": "games:Noise-v0", "kwargs": {"shape": [6, 6, 3]}, "history": 3}}
RECALL = {"env.id": "Repertory/Recall-v0", "env.kwargs": {"cues": 2, "delay": 2}, "actors.environments": 16}


def train(path, changes):
    return repertory.train(PRESET, out=path, settings=SMALL_IMPALA | changes, serial=True)


def played(stage, changes, steps=60):
    """A job, and the batches that an actor with the same weights has played for it."""
    with patch("repertory.algorithms.impala.QUEUE_BATCHES", 10):
        staged = stage(changes, PRESET)
    networks = staged.algorithm.networks()
    networks.load_state_dict({name: 0.3 * torch.randn_like(value) for name, value in networks.state_dict().items()})
    staged.publish(networks)
    turns(steps, Actor(staged.experiment, staged.role_context()))
    return staged, staged.algorithm.jobs(networks)["network"]


def test_the_distributions_equal_torchs():
    outputs, legal = torch.randn(1, 4).expand(4000, 4), torch.tensor([True, False, True, True]).expand(4000, 4)
    gaussian, categorical = Gaussian(outputs), Categorical(outputs + 1000 * ~legal, legal)
    normal = torch.distributions.Normal(outputs[:, :2], gaussian._log_std.exp())
    theirs = (torch.distributions.Independent(normal, 1), torch.distributions.Categorical(outputs.exp() * legal))
    for ours, reference in zip((gaussian, categorical), theirs, strict=True):
        action = ours.sample()
        torch.testing.assert_close(ours.log_probability(action), reference.log_prob(action))
        torch.testing.assert_close((ours.entropy(), ours.mode()), (reference.entropy(), reference.mode))
        assert -ours.log_probability(action).mean().item() == pytest.approx(ours.entropy()[0].item(), abs=0.08)


def test_unrolls_run_on_across_episodes_and_each_step_is_counted_once(stage):
    changes = {"env.id": "games:Counting-v0", "actors.environments": 1, "learner.batch_size": 3}
    staged, job = played(stage, changes, steps=15)
    data = staged.batches(job)["unrolls"].data
    length = int(data["observation"][0, 0, 0, 2])
    stream = np.arange(13) % (length + 1)
    assert data["observation"][:, :, 0, 1].tolist() == [stream[start : start + 5].tolist() for start in (0, 4, 8)]
    assert data["last"].equal(data["observation"][:, :, 0, 1] == length)
    assert staged.status().env_steps == np.count_nonzero(stream[:12] != length)


@pytest.mark.parametrize("whole", [{}, WHOLE], ids=["unrolls", "episodes"])
@pytest.mark.parametrize("task", [IMAGES, {"env.id": "games:Masked-v0"}, {"env.id": "games:Aim-v0"}], ids=str)
def test_the_learner_finds_the_probabilities_that_a_recurrent_actor_stored(stage, monkeypatch, task, whole):
    """A ratio of 1 needs the same stacks, masks and first states, and a reset at each episode's start."""
    seen = []
    monkeypatch.setattr(
        "repertory.algorithms.impala.vtrace",
        lambda value, reward, _, ratio, *__: seen.append(ratio) or (reward, reward),
    )
    staged, job = played(stage, task | whole | {"algorithm.lstm": 8})
    context = TrainingContext(staged.algorithm.run.learner, torch.device("cpu"))
    context.optimize, context.weights_version = lambda *_: None, 3
    for _ in range(3):
        batches = staged.batches(job)
        outcome = context.run(job, batches)
    (batch,) = batches.values()
    steps = ~batch.data["last"] if whole else ~batch.data["last"][:, :-1]
    assert batch.data["last"].any()
    assert seen[-1][seen[-1] != 0].tolist() == pytest.approx([1] * int(steps.sum()), abs=1e-4)
    assert (outcome.metrics["clipped_ratios"], outcome.metrics["policy_lag"]) == (0, 2)


def test_the_losses_of_one_step_are_the_papers(stage):
    algorithm = stage(
        {"algorithm.reward_scale": 2, "algorithm.reward_clip": 3, "algorithm.drift_penalty": 0.5}, PRESET
    ).algorithm
    networks = algorithm.networks().requires_grad_(False)
    for parameter in networks.parameters():
        parameter.zero_()
    data = {
        "observation": torch.zeros(2, 2, 1, 4),
        "action": torch.zeros(2, 2),
        "reward": torch.tensor([[1.0, 0], [5, 0]]),
        "discount": torch.zeros(2, 2),
        "last": torch.tensor([[False, True]] * 2),
        "log_probability": torch.tensor([[1.0, 1], [0.25, 1]]).log(),
    }
    terms = {name: term[:, 0].tolist() for name, term in algorithm.jobs(networks)["network"].terms(data).items()}
    assert terms["value_loss"] == pytest.approx([0.5, 4.5])
    assert terms["policy_loss"] == pytest.approx([(1 + 0.25) * np.log(2), (3 - 0.5) * np.log(2)])
    assert (terms["entropy"], terms["clipped_ratios"]) == (pytest.approx([np.log(2)] * 2), [False, True])


@given(st.lists(st.integers(1, 30), min_size=1, max_size=20))
def test_packed_sequences_hold_every_episode_in_one_piece_with_bounded_padding(lengths):
    rows, stops = pack_episodes(np.array(lengths)), np.cumsum(lengths)
    assert np.concatenate([np.unique(sequence) for sequence in rows]).tolist() == list(range(stops[-1]))
    assert np.isin(rows[:, -1] + 1, stops).all()
    assert rows.size <= 2 * stops[-1] + max(lengths)


def test_fresh_unrolls_are_read_once_beside_their_share_of_replayed_ones(stage):
    staged = stage({"algorithm.replay_share": 0.75, "stop.updates": 20}, PRESET)
    learner, actor = Learner(staged.experiment, staged.role_context()), Actor(staged.experiment, staged.role_context())
    while learner.step(0.0):
        actor.step(0.0)
    status = staged.status()
    fresh, replayed = status.tables["unrolls"], status.tables["replayed"]
    assert fresh.inserted == replayed.size == fresh.sampled + fresh.size
    assert replayed.sampled == pytest.approx(3 * fresh.sampled, abs=24)
    assert 3 * fresh.inserted < status.env_steps <= 4 * fresh.inserted


@pytest.mark.parametrize("whole", [{}, WHOLE], ids=["unrolls", "episodes"])
@pytest.mark.parametrize(("device", "precision"), [("meta", "float32"), ("cpu", "bfloat16")])
def test_a_step_stays_on_its_device_and_gives_float32_losses(stage, whole, device, precision):
    staged, job = played(stage, IMAGES | whole | {"algorithm.lstm": 8, "learner.precision": precision})
    batches = {
        key: Batch(**vars(batch) | {"data": {name: column.to(device) for name, column in batch.data.items()}})
        for key, batch in staged.batches(job).items()
    }
    job = staged.algorithm.jobs(staged.algorithm.networks().to(device))["network"]
    losses = TrainingContext(staged.algorithm.run.learner, torch.device(device)).run(job, batches).metrics
    assert {(loss.device.type, loss.dtype) for loss in losses.values()} == {(device, torch.float32)}


@pytest.mark.parametrize(
    ("changes", "low", "high"),
    [
        ({"algorithm.lstm": 16}, 0.95, 1),
        ({"algorithm.lstm": 16, "replay.capacity": 1000, "replay.samples_per_insert": 2} | WHOLE, 0.95, 1),
        ({}, 0.4, 0.6),
    ],
    ids=["unrolls", "episodes", "no core"],
)
@pytest.mark.slow
def test_a_cue_is_recalled_with_the_core_and_guessed_without_it(tmp_path, changes, low, high):
    usual = {"algorithm.reward_scale": 1, "algorithm.unroll_length": 8, "learner.batch_size": 16, "stop.updates": 200}
    run = train(tmp_path, RECALL | usual | {"learner.learning_rate": 0.01, "learner.publish_every": 2} | changes)
    assert low <= evaluate(tmp_path, "latest", 400, 0)["mean_return"] <= high
    agent, env, score = repertory.load(run), gymnasium.make(RECALL["env.id"], **RECALL["env.kwargs"]), 0
    for episode in range(200):
        observation, _ = env.reset(seed=episode)
        agent.reset()
        for _ in range(4):
            observation, reward, *_ = env.step(agent.act(observation))
        score += reward / 200
    assert low - 0.05 <= score <= high + 0.05


@pytest.mark.slow
def test_a_gaussian_policy_learns_a_box_and_its_agent_acts_in_the_environments_units(tmp_path):
    changes = {"env.id": "games:Aim-v0", "algorithm.reward_scale": 1, "actors.environments": 32, "stop.updates": 300}
    run = train(tmp_path, changes | {"learner": {"batch_size": 32, "learning_rate": 0.005, "publish_every": 2}})
    action = repertory.load(run).act([0.5])
    assert (action.dtype, action.shape) == (np.float32, (2, 1))
    assert action[:, 0] == pytest.approx([17, 1], abs=0.8)
    assert {"policy_lag", "clipped_ratios", "entropy"} <= metrics(run, "learner")[-1].keys()
    prepare_resume(run, {"stop.updates": 302, "evaluation.epsilon": 1}, None, time.monotonic()).supervise(
        Placement(serial=True)
    )
    assert evaluate(tmp_path, "latest", 50, 0)["mean_return"] < -0.8, "random actions"
    for change, cause in (({"unroll_length": 5}, "unrolls of 4 steps, not 5"), ({"replay_share": 0.5}, "other tables")):
        with pytest.raises(repertory.InputError, match=cause):
            prepare_resume(run, {"algorithm": change}, 1, time.monotonic())


@pytest.mark.slow
def test_it_learns_under_masks(tmp_path):
    changes = {"env.id": "games:Masked-v0", "algorithm.reward_scale": 1, "algorithm.gamma": 0, "stop.updates": 250}
    train(tmp_path, changes | {"actors.environments": 16, "learner": {"batch_size": 16, "learning_rate": 0.02}})
    assert evaluate(tmp_path, "latest", 100, 0)["mean_return"] > 3.5


def test_an_episode_past_its_limit_is_an_error(tmp_path):
    changes = WHOLE | {"env.id": "games:Probe-v0", "env.kwargs.endless": True, "algorithm.longest_episode": 30}
    with pytest.raises(repertory.InputError, match="longer than the 30 steps"):
        train(tmp_path, changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env.id": "openspiel:tic_tac_toe", "algorithm.lstm": 8}, "lstm must be 0"),
        (WHOLE | {"algorithm.replay_share": 0.5}, "replay_share is for unrolls"),
        ({"learner.count": 3}, "shared equally by 3"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, changes, cause):
    with pytest.raises(repertory.InputError, match=cause):
        train(tmp_path, changes)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("whole", [{}, WHOLE], ids=["unrolls", "episodes"])
def test_a_recurrent_policy_acts_and_learns_on_a_gpu(tmp_path, whole):
    devices = {"learner.device": "cuda", "actors.device": "cuda"}
    run = train(tmp_path, IMAGES | whole | devices | {"algorithm.lstm": 8, "stop.updates": 20})
    assert np.isfinite(metrics(run, "learner")[-1]["value_loss"])


@pytest.mark.slow
def test_the_memory_preset_recalls_every_cue_within_half_its_budget(tmp_path):
    run = repertory.train("impala-memory", out=tmp_path, seed=0, serial=True)
    assert run.status()["env_steps"] < 250_000
    assert repertory.evaluate(run)["mean_return"] == 1


@pytest.mark.parametrize("preset", ["impala-memory", "impala-pendulum", "impala-minatar-multitask"])
@pytest.mark.slow
def test_a_preset_passes_its_rehearsal(preset):
    assert list(rehearse(preset, {}))[-1] == "Loaded the checkpoint and played with it"
