import math

import numpy as np
import pytest
import torch
from harness import Stage, metrics, turns
from planners import best_params

import repertory
from actors.actor import Actor
from learner.update import TrainingContext
from protocol.errors import InputError
from protocol.interfaces.policy import Explore
from protocol.interfaces.task import Situation
from protocol.messages import Sample
from protocol.transport.client import read_batch
from repertory._api.evaluation import evaluate
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory.networks.distributions import BetaBox, PowerSpherical

TINY = {"env.kwargs.expansions": 5, "algorithm.hidden": [16, 16], "actors.environments": 4, "replay.min_size": 64}
TINY |= {"learner.batch_size": 16, "learner.device": "cpu", "evaluation.episodes": 2, "stop.minutes": 0}


def drawn(kind, direction, concentration, count=200_000):
    torch.manual_seed(0)
    outputs = torch.tensor([*direction, 0.0], requires_grad=True)
    return outputs, kind(outputs, concentration), kind(outputs.expand(count, -1), concentration).sample()


@pytest.mark.parametrize("kappa", [0.5, 100, 5000])
@pytest.mark.parametrize("direction", [[1.0, 0, 0, 0, 0, 0], [-1.0, 0, 0, 0, 0, 0], [-1.0, 2, 0, 3, 1, -2], [3.0, 4]])
def test_the_power_sphericals_mean_and_entropy_match_their_closed_forms(direction, kappa):
    _, distribution, samples = drawn(PowerSpherical, direction, kappa)
    size, samples, mode = len(direction), samples.detach().double(), distribution.mode.detach().double()
    alpha, beta = (size - 1) / 2 + kappa, (size - 1) / 2
    assert samples.norm(dim=1).numpy() == pytest.approx(1, abs=1e-5)
    spread = 4 * samples.std(0).max().item() / len(samples) ** 0.5
    assert samples.mean(0).numpy() == pytest.approx(mode.numpy() * (alpha - beta) / (alpha + beta), abs=spread)
    # The normaliser by quadrature over the angle to the mode, so that it owes nothing to the paper's.
    angle = (np.arange(200_000) + 0.5) * np.pi / 200_000
    ring = 2 * np.pi**beta / math.gamma(beta) * np.sin(angle) ** (size - 2)
    normaliser = (((1 + np.cos(angle)) / 2) ** kappa * ring).mean() * np.pi
    cosine = (samples / samples.norm(dim=1, keepdim=True)) @ (mode / mode.norm())
    log_density = kappa * ((1 + cosine) / 2).log() - math.log(normaliser)
    assert distribution.entropy().item() == pytest.approx(-log_density.mean().item(), abs=0.02)


def test_a_sample_carries_the_gradient_of_the_mean():
    outputs, distribution, samples = drawn(PowerSpherical, [1.0, 2, -2], 4)
    exact = distribution.mode[1] * distribution.concentration / (distribution.concentration + 2)
    expected, found = (torch.autograd.grad(mean, outputs)[0] for mean in (exact, samples[:, 1].mean()))
    assert found.numpy() == pytest.approx(expected.numpy(), abs=0.003)


def test_the_boxs_mean_and_entropy_match_its_samples():
    _, distribution, samples = drawn(BetaBox, [0.0, -1.5], 10)
    samples = samples.detach().numpy()
    assert abs(samples).max() < 1
    assert samples.mean(0) == pytest.approx(np.tanh([0, -1.5]) * 10 / 12, abs=0.003)
    shares = [np.histogram(axis, 400, (-1, 1))[0] / len(axis) for axis in samples.T]
    counted = sum(-(share[share > 0] * np.log(200 * share[share > 0])).sum() for share in shares)
    assert distribution.entropy().item() == pytest.approx(counted, abs=0.02)


@pytest.mark.parametrize("params", ["box", "sphere"])
@pytest.mark.slow
def test_the_generator_finds_a_black_boxs_best_params_and_its_entropy_meets_the_target(params, tmp_path):
    (tmp_path / "run.toml").write_text(f"""
        env = {{ id = "planners:BlackBox-v0", kwargs = {{ params = "{params}" }} }}
        algorithm = {{ name = "magic", params = "{params}", hidden = [48, 48], target_entropy = -1, alpha_rate = 2 }}
        replay = {{ capacity = 10_000, samples_per_insert = 16 }}
        learner = {{ learning_rate = {{ start = 1e-2, end = 1e-4 }}, precision = "float32", publish_every = 10 }}
        evaluation.episodes = 0
        stop.updates = 1000
    """)
    changes = {"learner.log_seconds": 0.5, "learner.max_grad_norm": 1}
    run = repertory.train(tmp_path / "run.toml", out=tmp_path / "run", settings=changes, serial=True)
    agent, contexts = repertory.load(run), np.random.default_rng(0).uniform(-1, 1, (100, 2))
    errors = np.array([agent.act(context) - best_params(context, params) for context in contexts])
    assert abs(errors).mean() < 0.08, "params that ignore the context are off by over 0.25"
    assert metrics(run, "learner")[-1]["entropy"] == pytest.approx(-1, abs=0.4)


@pytest.fixture
def light_dark(tmp_path):
    stage = Stage(tmp_path, build_experiment(read_settings("magic-light-dark", TINY)))
    stage.publish(stage.algorithm.networks())
    turns(40, Actor(stage.experiment, stage.role_context()))
    yield stage
    stage.server.close()


def test_replay_holds_the_planners_value_for_unit_vectors(light_dark):
    data = read_batch(light_dark.client.channel.call(Sample("experience", 500, 0))).data
    assert (data["context"].shape, data["state"].shape) == ((500, 4), (500, 32, 2))
    assert np.linalg.norm(data["params"].reshape(-1, 6), axis=1) == pytest.approx(1, abs=1e-5)
    first_calls = data["value"][data["context"][:, 3] == -1]
    assert first_calls.min() == pytest.approx(-100 * 0.98**59 - 5 * (1 - 0.98**59)), "not the reward of -0.8"


def test_params_are_random_until_the_first_update_which_steps_the_critic_the_generator_and_alpha(light_dark):
    algorithm, networks = light_dark.algorithm, light_dark.algorithm.networks()
    policy = algorithm.policy(networks, Explore(np.random.default_rng(0), np.zeros(1)))
    situation = Situation(np.ones((2000, 1, 68), np.float32), None, np.ones(2000, bool))

    def agreement():
        with torch.inference_mode():
            return np.linalg.norm(policy.act(situation, 0).action.mean(0).reshape(8, 6), axis=1)

    assert agreement().max() < 0.08
    (job,), changed = algorithm.jobs(networks).values(), []
    parts = {**networks, "alphas": job.state["alphas"]}

    class Watching(TrainingContext):
        def optimize(self, loss, *optimizers):
            before = {name: torch.nn.utils.parameters_to_vector(part.parameters()) for name, part in parts.items()}
            super().optimize(loss, *optimizers)
            after = {name: torch.nn.utils.parameters_to_vector(part.parameters()) for name, part in parts.items()}
            changed.append([name for name in parts if not before[name].equal(after[name])])

    Watching(algorithm.run.learner, torch.device("cpu")).run(job, light_dark.batches(job))
    assert changed == [["critic"], ["generator"], ["alphas"]]
    assert agreement() == pytest.approx(100 / 105, abs=0.02)
    assert job.state["alphas"][0].shape == (8,) and (job.state["alphas"][0] < 0).all(), "entropy is above its target"


def test_the_critic_ignores_the_order_of_particles_and_of_interchangeable_params(light_dark):
    critic = light_dark.algorithm.networks()["critic"]
    context, state, params = torch.randn(5, 4), torch.randn(5, 32, 2), torch.randn(5, 8, 6)
    mean = critic(context, state, params.flatten(1))[0]
    assert torch.allclose(critic(context, state.flip(1), params.flip(1).flatten(1))[0], mean, atol=1e-6)
    assert not torch.allclose(critic(context, 2 * state, params.flatten(1))[0], mean, atol=1e-6)


def test_the_log_and_eval_give_values_returns_success_and_the_planners_statistics(tmp_path):
    run = repertory.train("magic-light-dark", out=tmp_path, settings=TINY | {"stop.updates": 30}, serial=True)
    for values in (metrics(run, "learner")[-1], evaluate(tmp_path, "latest", 20, 0)):
        assert 0 <= values["success"] < 0.5 and values["nodes"] > values["depth"] > 0
        assert -106 < values["mean_return"] < 0
    assert -100 < metrics(run, "learner")[-1]["value"] < -20
    assert "| success " in (tmp_path / "learner.log").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.kwargs.actions": 3}, "Discrete actions"),
        ({"env.kwargs.observation": {"goal": [2]}}, "must show a `context`"),
        ({"env.kwargs.observation": {"context": [2], "state": [3]}}, r"\[particles, size\]"),
        ({"env.kwargs.actions": [1], "algorithm.params": "sphere"}, "at least two numbers"),
        ({"env.kwargs.actions": [0]}, "env.kwargs of Repertory/Outside-v0"),
        ({"env.kwargs.observation": [2**20, 2**20]}, "past the limit"),
        ({"actors.count": 1}, "only outside actors can play"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        repertory.train("magic-outside", out=tmp_path / "run", settings=changes)
    assert not (tmp_path / "run").exists()
