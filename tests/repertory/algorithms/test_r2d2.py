import math
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from harness import Stage, turns
from q_learning import q_losses

import repertory
from actors.actor import Actor
from protocol.errors import InputError
from repertory._api.evaluation import evaluate
from repertory._commands.export import export
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings
from repertory.networks.inference import onnxruntime  # imported there with its telemetry off

BURN_IN, LENGTH, N, GAMMA, UNITS, ETA = 3, 6, 3, 0.9, 4, 0.9
SMALL = {
    "algorithm": {"hidden": [8], "lstm": UNITS, "burn_in": BURN_IN, "chunk_length": LENGTH, "n_step": N},
    "algorithm.gamma": GAMMA,
    "algorithm.priority_exponent": 1,
    "algorithm.value_rescaling": True,  # as in the paper
    "algorithm.normalize_rewards": False,
    "actors.environments": 3,
    "replay": {"min_size": 1, "samples_per_insert": 0},
    "learner.batch_size": 24,
}
# Episodes that end inside sequences: by truncation under a frame stack, and by termination under action masks.
ENVIRONMENTS = [
    {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 7}, "history": 3},
    {"id": "games:Masked-v0"},
]


@pytest.fixture
def played(tmp_path):
    """Let an actor play with random weights. Returns the job that trains those weights, and a batch for it."""

    def play(env, **changes):
        changes = SMALL | {"env": env} | {f"algorithm.{name}": value for name, value in changes.items()}
        staged = Stage(tmp_path, build_experiment(read_settings("r2d2", changes)))
        torch.manual_seed(0)
        networks = staged.algorithm.networks()
        for weight in (*networks["q"].core.parameters(), networks["q"].head.weight[:, -UNITS:]):
            torch.nn.init.normal_(weight)  # so that the memory matters
        staged.publish(networks, version=1)
        with closing(staged.server), closing(Actor(staged.experiment, staged.role_context())) as actor:
            turns(5 * LENGTH, actor)
            job = staged.algorithm.jobs(networks)["q"]
            return job, staged.batches(job)["steps"]

    return play


def h(x):
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 0.001 * x


def h_inverse(x):
    return math.copysign(((math.sqrt(1 + 0.004 * (abs(x) + 1.001)) - 1) / 0.002) ** 2 - 1, x)


def q_values(network, sequence):
    """One step at a time, from the stored state. Returns the head's output for each step after the burn-in."""
    state, outputs = tuple(sequence["state"].chunk(2)), []
    for t, frames in enumerate(sequence["observation"]):
        previous_action = torch.eye(network.head.out_features)[sequence["action"][t]]
        if sequence["last"][t]:  # these columns start one row earlier, so step t begins an episode
            state, previous_action = (torch.zeros(UNITS), torch.zeros(UNITS)), 0 * previous_action
        if t == BURN_IN:
            state = (state[0].detach(), state[1].detach())
        features = network.body(network.normalizer(frames[None]))[0]
        state = network.core(torch.cat([features, previous_action]), state)
        outputs.append(network.head(torch.cat([features, state[0]])))
    return outputs[BURN_IN:]


def td_errors(online, target, sequence):
    """Section 2.3 of the paper: n-step double Q-learning, with the target h(sum of rewards + gamma^n h^-1(Q))."""
    q, q_target = q_values(online, sequence), q_values(target, sequence)
    action, reward, discount, last = (
        sequence[name][1 + BURN_IN :].tolist() for name in ("action", "reward", "discount", "last")
    )
    errors = []
    for t in range(LENGTH):
        if last[t]:
            continue
        total, weight, end = 0.0, 1.0, t
        while end < t + N and not last[end]:
            total, weight, end = total + weight * reward[end], weight * GAMMA * discount[end], end + 1
        legal = [a for a in range(len(q[end])) if "legal" not in sequence or sequence["legal"][end, a]]
        best = max(legal, key=lambda a: q[end][a].item(), default=0)
        errors.append(h(total + weight * h_inverse(q_target[end][best].item())) - q[t][action[t]])
    return torch.stack(errors)


@pytest.mark.parametrize("env", ENVIRONMENTS, ids=["truncated", "masked"])
def test_losses_gradients_and_priorities_equal_the_papers(played, env):
    job, batch = played(env, dueling=False)
    online, target = job._online, job.state["target"]
    torch.nn.init.normal_(target.head.weight)
    data = {name: column[:8] for name, column in batch.data.items()}
    assert data["last"][:, 1 + BURN_IN : -N].any() and data["state"].any()
    errors = [td_errors(online, target, {name: column[i] for name, column in data.items()}) for i in range(8)]
    expected = torch.stack([error.square().sum() / 2 / LENGTH for error in errors])
    losses, priorities, _ = q_losses(job, data)
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-5)
    mixed = [(ETA * error.abs().max() + (1 - ETA) * error.abs().mean()).item() for error in errors]
    assert priorities.tolist() == pytest.approx(mixed, rel=1e-3)
    gradients = (torch.autograd.grad(loss.sum(), list(online.parameters())) for loss in (losses, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("env", "changes"),
    [
        (ENVIRONMENTS[0], {}),
        (ENVIRONMENTS[1], {"burn_in": 0, "target_period": 0}),
        (ENVIRONMENTS[1], {"burn_in": 0, "action_gap": 0.9}),
        ({"id": "Repertory/Recall-v0"}, {"burn_in": 2 * LENGTH, "categorical": True, "value_rescaling": False}),
    ],
)
def test_the_learner_recovers_the_actors_priorities_from_the_stored_state(played, env, changes):
    job, batch = played(env, **changes)
    _, priorities, _ = q_losses(job, batch.data)
    assert (batch.probability / batch.probability.sum()).tolist() == pytest.approx(
        (priorities / priorities.sum()).tolist(), rel=2e-3
    )
    _, forgetful, _ = q_losses(job, batch.data | {"state": 0 * batch.data["state"]})
    assert changes.get("burn_in") == 2 * LENGTH or not torch.allclose(forgetful, priorities, rtol=2e-3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env.id": "openspiel:tic_tac_toe"}, "nothing to remember"),
        ({"algorithm.categorical": True, "algorithm.value_rescaling": True}, "scalar targets"),
    ],
)
def test_what_it_cannot_learn_is_refused_with_the_cause(changes, cause):
    with pytest.raises(InputError, match=cause):
        build_experiment(read_settings("r2d2", changes))


@pytest.mark.slow
def test_it_recalls_a_cue_in_evaluation_in_a_loaded_agent_and_in_an_exported_one(tmp_path):
    changes = {"env.id": "Repertory/Recall-v0", "env.kwargs.delay": 2, "stop.steps": 0, "stop.updates": 300}
    changes |= {"algorithm": {"hidden": [16], "lstm": 16, "chunk_length": 5, "burn_in": 1, "n_step": 3}}
    changes |= {"algorithm.target_period": 10, "learner.learning_rate": 1e-2, "evaluation.episodes": 0}
    run = repertory.train("r2d2", out=tmp_path / "run", settings=changes, serial=True)
    assert evaluate(run.path, "latest", 50, 0)["mean_return"] == 1  # guessing earns 0.25

    list(export(run.path, "latest", tmp_path / "agent.onnx", None))
    exported, agent = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), repertory.load(run)
    env = gymnasium.make("Repertory/Recall-v0", delay=2)
    for seed in range(12):
        (observation, _), ended, state = env.reset(seed=seed), False, np.zeros((1, 2 * 16 + 4), np.float32)
        agent.reset()
        while not ended:
            (action,), values, state = exported.run(None, {"observation": observation[None], "state": state})
            assert agent.value(observation) == pytest.approx(values.max(), abs=1e-3)
            assert agent.act(observation) == action
            observation, reward, ended, _, _ = env.step(action)
        assert reward == 1
