import math
from statistics import NormalDist

import numpy as np
import pytest
import torch
from harness import small_algorithm, train_small
from hypothesis import given
from hypothesis import strategies as st
from q_learning import q_losses

import repertory
from actors.chunker import Chunker
from learner.update import TrainingContext
from protocol.interfaces.policy import Explore
from protocol.interfaces.task import Situation
from protocol.tables import Batch, Chunks
from repertory._api.evaluation import evaluate
from repertory.estimators.targets import gaussian_histogram, n_step, project

CPU = torch.device("cpu")
LINEAR = {"algorithm.hidden": [], "algorithm.dueling": False, "replay.min_size": 1}
SWITCHES = {
    "double": True,
    "dueling": True,
    "n_step": 3,
    "prioritized": True,
    "categorical": True,
    "noisy": True,
    "epsilon_spread": 7,
}


def job_with(algorithm, weight, bias):
    """A DQN job whose Q-values are a linear function of the observation."""
    networks = algorithm.networks()
    networks["q"].head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return algorithm.jobs(networks)["q"]


def transitions(observation, following, action, reward, discount, **more):
    frames = torch.tensor([observation, following]).transpose(0, 1)[:, :, None]
    data = {"reward": torch.tensor(reward)[:, None], "discount": torch.tensor(discount)[:, None]}
    return data | {"observation": frames, "action": torch.tensor(action), "last": data["reward"] < -1e9} | more


def targets_through_replay(stage, rewards, terminated, gamma, n, final_value, chunk_length):
    """The learner's target for each step of one episode, after its rows have passed through the chunker and replay.

    Each observation equals its own value, and step t shows t. The next episode shows -100 and has rewards of 100,
    so any leak from it is obvious.
    """
    changes = {"algorithm.gamma": gamma, "algorithm.n_step": n, "algorithm.chunk_length": chunk_length}
    changes |= {"env.id": "games:Probe-v0", "algorithm.prioritized": True}
    staged = stage(LINEAR | changes | {"algorithm.priority_exponent": 1})
    rows = [(step, reward, 1, False) for step, reward in enumerate(rewards)]
    rows[-1] = (*rows[-1][:2], not terminated, False)
    chunker, initial_priorities = Chunker(staged.algorithm.cut), {}

    def send(chunks):
        if chunks:
            (chunks,) = staged.algorithm.record(chunks).values()
            initial_priorities.update(
                zip(chunks.rows["observation"][chunks.item, 0], chunks.priority[chunks.item], strict=True)
            )
            chunks.per_chunk["weights_version"] = np.zeros(len(chunks.lengths), np.int64)
            staged.client.add("steps", chunks)

    for value, reward, discount, last in [*rows, (final_value, 0, 0, True), *[(-100, 100, 1, False)] * 2]:
        floats = {
            "observation": [[value]],
            "reward": [reward],
            "discount": [discount],
            "q_taken": [0],
            "q_best": [value],
        }
        row = {name: np.array(column, np.float32) for name, column in floats.items()}
        chunker.append(row | {"action": np.zeros(1, np.int32), "last": np.array([last])})
        if chunker.full:
            send(chunker.take())
    send(chunker.drain())

    job = job_with(staged.algorithm, [[1.0], [1.0]], [0.0, 0.0])
    read = job.reads["steps"]
    batch = TrainingContext(staged.algorithm.run.learner, CPU).to_device(staged.sample(5000, read.windows, read.fields))
    _, errors, values = q_losses(job, batch.data)
    targets = dict(zip(values[:, 0].tolist(), (errors + values[:, 0]).tolist(), strict=True))
    steps = range(len(rewards))
    assert [initial_priorities[step] for step in steps] == pytest.approx([targets[step] for step in steps])
    return [targets[step] for step in steps]


@pytest.mark.parametrize(("terminated", "target"), [(False, 10), (True, 1)])
def test_truncation_bootstraps_from_the_final_observation(stage, terminated, target):
    assert targets_through_replay(stage, [1], terminated, 0.9, 1, 10, 10) == pytest.approx([target])


@pytest.mark.parametrize("chunk_length", [1, 2, 10])
@pytest.mark.parametrize(("terminated", "targets"), [(True, [3, 4, 4]), (False, [4, 6, 8])])
def test_three_step_targets_stop_at_the_episodes_end(stage, terminated, targets, chunk_length):
    assert targets_through_replay(stage, [1, 2, 4], terminated, 0.5, 3, 8, chunk_length) == pytest.approx(targets)


def test_a_reward_on_a_chunks_last_step_and_just_after_it_reaches_the_target(stage):
    # Steps 0 and 1 are one chunk. Step 0: 0 + 8/2 + V(2)/4. Step 1: 8 + 16/2 + V(3)/4.
    assert targets_through_replay(stage, [0, 8, 16, 0, 4], True, 0.5, 2, 9, 2)[:2] == pytest.approx([4.5, 16.75])


@given(
    st.lists(st.floats(-5, 5, width=32), min_size=1, max_size=6),
    st.integers(1, 6),
    st.booleans(),
    st.floats(0, 1),
)
def test_n_step_equals_the_papers_sum(rewards, n, terminated, gamma):
    rows = [(reward, 1.0, False) for reward in rewards] + [(0.0, 0.0, True)] * n
    rows[len(rewards) - 1] = (rewards[-1], 1.0 - terminated, False)
    total, bootstrap_discount = n_step(*(torch.tensor([column]) for column in zip(*rows[:n], strict=True)), gamma)
    assert total.item() == pytest.approx(sum(gamma**k * reward for k, reward in enumerate(rewards[:n])), abs=1e-4)
    ended = terminated and len(rewards) <= n
    assert bootstrap_discount.item() == pytest.approx(0 if ended else gamma ** min(n, len(rewards)), abs=1e-6)


@pytest.mark.parametrize(("reward", "expected"), [(3, {3: 1}), (2.5, {2: 0.5, 3: 0.5}), (50, {10: 1}), (-50, {-10: 1})])
def test_a_terminal_reward_projects_on_its_nearest_atoms(reward, expected):
    projected = project(torch.full((1, 21), 1 / 21), torch.full((1, 21), float(reward)), torch.linspace(-10, 10, 21))
    assert projected[0].tolist() == pytest.approx([expected.get(atom, 0) for atom in range(-10, 11)], abs=1e-5)


@given(st.floats(-15, 15), st.floats(0, 1), st.integers(0, 99))
def test_the_projection_equals_equation_7_of_the_paper(reward, gamma, seed):
    support, probabilities = np.linspace(-4, 6, 6), np.random.default_rng(seed).dirichlet(np.ones(6))
    moved = reward + gamma * support
    expected = [
        sum(
            min(1, max(0, 1 - abs(min(6, max(-4, value)) - atom) / 2)) * probability
            for value, probability in zip(moved, probabilities, strict=True)
        )
        for atom in support
    ]
    projected = project(torch.tensor(probabilities)[None], torch.tensor(moved)[None], torch.tensor(support))
    assert projected[0].tolist() == pytest.approx(expected, abs=1e-9)


def test_the_categorical_loss_is_the_cross_entropy_with_the_shifted_distribution():
    changes = {
        "env.id": "games:Probe-v0",
        "algorithm.n_step": 1,
        "algorithm.gamma": 1,
        "algorithm.categorical": True,
    }
    algorithm = small_algorithm(
        LINEAR | changes | {"algorithm.atoms": 3, "algorithm.value_min": 0, "algorithm.value_max": 2}
    )
    job = job_with(algorithm, [[0.0]] * 6, np.log([0.5, 0.25, 0.25, 0.25, 0.25, 0.5]).tolist())
    losses, errors, _ = q_losses(job, transitions([[0.0]], [[0.0]], [0], [0.5], [1.0]))
    # Action 1 is better. Moved up by a half, its distribution becomes 1/8, 2/8, 5/8.
    assert losses.item() == pytest.approx(-(math.log(0.5) / 8 + 7 * math.log(0.25) / 8))
    assert errors.item() == pytest.approx(0.5 + 1.25 - 0.75)


@given(st.floats(-4, 6), st.floats(0.1, 3))
def test_the_gaussian_histogram_equals_the_papers_truncated_gaussian(mean, sigma):
    cdf = NormalDist(mean, 2 * sigma).cdf
    expected = [(cdf(atom + 1) - cdf(atom - 1)) / (cdf(7) - cdf(-5)) for atom in range(-4, 7, 2)]
    histogram = gaussian_histogram(torch.tensor([mean]), torch.linspace(-4, 6, 6), sigma)
    assert histogram[0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("reward", "learned", "beyond"), [(-0.3, -0.3, 0), (40.0, 40, 0), (1e6, 80, 1)])
def test_hl_gauss_learns_a_rescaled_return_and_reports_one_beyond_its_atoms(reward, learned, beyond):
    changes = {"categorical": True, "histogram_sigma": 0.75, "value_rescaling": True, "n_step": 1}
    changes |= {"value_min": -8, "value_max": 80, "atoms": 64, "prioritized": True}
    algorithm = small_algorithm(LINEAR | {"env.id": "games:Probe-v0", "algorithm": changes, "learner.learning_rate": 1})
    job, context = algorithm.jobs(algorithm.networks())["q"], TrainingContext(algorithm.run.learner, CPU)
    batch = Batch(transitions([[0.0]], [[0.0]], [0], [reward], [0.0]), {}, torch.ones(1), np.arange(1), 1)
    for _ in range(150):
        outcome = context.run(job, {"steps": batch})
    assert q_losses(job, batch.data)[2][0, 0].item() == pytest.approx(learned, rel=0.03)
    assert outcome.metrics["beyond_support"] == beyond
    assert beyond or outcome.writes[0].priority < 0.05


@pytest.mark.parametrize(
    ("action", "other", "legal", "penalty"),
    [(0, 0.4, True, 0.2), (1, 0.4, True, 0), (0, 9.0, True, 0.5), (0, 0.4, False, 0)],
    ids=["worse", "best", "far worse", "best of the legal"],
)
def test_advantage_learning_lowers_a_target_by_a_share_of_its_gap(action, other, legal, penalty):
    changes = {"action_gap": 0.5, "n_step": 1, "prioritized": True}
    algorithm = small_algorithm(LINEAR | {"env.id": "games:Probe-v0", "algorithm": changes})
    values = [0.0, other]
    job = job_with(algorithm, [[0.0], [0.0]], values)
    data = transitions([[0.0]], [[0.0]], [action], [2.0], [0.0], legal=torch.tensor([[[True, legal], [True, True]]]))
    error = 2 - penalty - values[action]
    assert q_losses(job, data)[1].item() == pytest.approx(error)
    rows = {"reward": [2, 0], "discount": [0, 0], "q_taken": [values[action], 0], "q_best": [other * legal, 0]}
    rows = {name: np.array(column, np.float32) for name, column in rows.items()} | {"last": np.array([False, True])}
    assert algorithm.record(Chunks(rows, np.array([2])))["steps"].priority[0] == pytest.approx(error)


@pytest.mark.parametrize(("on", "shapes"), [(False, [(8, 216)]), (True, [(8, 216), (6, 4, 3, 3)])])
def test_muon_takes_the_convolutions_after_the_first_only_if_asked(on, shapes):
    changes = {"convolutions": [[4, 3, 1], [6, 3, 1]], "hidden": [8], "muon": 1, "muon_convolutions": on}
    algorithm = small_algorithm({"env.id": "MinAtar/Breakout-v1", "algorithm": changes})
    muon = algorithm.jobs(algorithm.networks())["q"].state["muon"]
    assert [matrix.shape for matrix in muon.param_groups[0]["params"]] == shapes


@pytest.mark.parametrize("categorical", [False, True])
def test_an_empty_terminal_mask_gives_finite_gradients(categorical):
    algorithm = small_algorithm(
        {"env.id": "games:Probe-v0", "algorithm.n_step": 1, "algorithm.categorical": categorical}
    )
    networks = algorithm.networks()
    data = transitions([[1.0]], [[1.0]], [0], [1.0], [0.0], legal=torch.tensor([[[False, False]]]))
    q_losses(algorithm.jobs(networks)["q"], data)[0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in networks.parameters())


@pytest.mark.parametrize("double", [False, True])
def test_an_illegal_next_action_is_not_bootstrapped_from(double):
    changes = {
        "env.id": "games:Probe-v0",
        "algorithm.n_step": 1,
        "algorithm.gamma": 0.9,
        "algorithm.double": double,
    }
    job = job_with(small_algorithm(LINEAR | changes), [[1.0], [100.0]], [0.0, 0.0])
    data = transitions([[0.0]], [[1.0]], [0], [0.0], [1.0], legal=torch.tensor([[[True, False]]]))
    assert q_losses(job, data)[1].item() == pytest.approx(0.9)


@pytest.mark.parametrize(("double", "period", "target"), [(False, 9, 5), (True, 9, 2), (False, 0, 7)])
def test_double_q_picks_with_the_online_network_and_values_with_the_target(double, period, target):
    changes = {
        "algorithm.n_step": 1,
        "algorithm.gamma": 1,
        "algorithm.double": double,
        "algorithm.target_period": period,
    }
    job = job_with(small_algorithm(LINEAR | changes | {"env.id": "games:Probe-v0"}), [[2.0], [5.0]], [0.0, 0.0])
    job._online.head.weight.data = torch.tensor([[7.0], [3.0]])
    assert q_losses(job, transitions([[0.0]], [[1.0]], [0], [0.0], [1.0]))[1].item() == target


def test_dueling_centres_the_advantages_on_the_value():
    algorithm = small_algorithm(LINEAR | {"env.id": "games:Probe-v0", "algorithm.dueling": True})
    job = job_with(algorithm, [[0.0]] * 3, [1.0, 3.0, 10.0])
    assert job._online(torch.zeros(1, 1, 1)).flatten().tolist() == [9, 11]


def test_importance_weights_multiply_each_loss_before_the_mean_and_rewards_are_clipped():
    changes = {"algorithm.prioritized": True, "algorithm.importance_exponent": 1, "algorithm.reward_clip": 4}
    algorithm = small_algorithm(LINEAR | changes | {"env.id": "games:Probe-v0", "algorithm.n_step": 1})
    job = job_with(algorithm, [[0.0], [0.0]], [0.0, 0.0])
    data = transitions([[0.0]] * 2, [[0.0]] * 2, [0, 0], [-2.0, 99.0], [0.0, 0.0])
    batch = Batch(data, {}, torch.tensor([0.1, 0.4]), np.arange(2), 2)
    outcome = TrainingContext(algorithm.run.learner, CPU).run(job, {"steps": batch})
    assert outcome.metrics["loss"].item() == pytest.approx((2 * 1 + 8 / 4) / 2)
    assert outcome.writes[0].priority.tolist() == [2, 4]


def test_noise_is_drawn_anew_for_collecting_and_learning_and_is_off_in_evaluation():
    algorithm = small_algorithm({"env.id": "games:Probe-v0", "algorithm.noisy": True, "algorithm.n_step": 1})
    networks, frames = algorithm.networks(), torch.ones(1, 1, 1)
    job, data = algorithm.jobs(networks)["q"], transitions([[1.0]], [[1.0]], [0], [0.0], [1.0])
    assert not torch.equal(q_losses(job, data)[2], q_losses(job, data)[2])
    assert not torch.equal(job.state["target"](frames), job.state["target"](frames))
    algorithm.policy(networks.eval(), Explore(np.random.default_rng(0), np.zeros(1)))
    assert not torch.equal(networks["q"](frames), networks["q"](frames))
    algorithm.policy(networks, None)
    assert torch.equal(networks["q"](frames), networks["q"](frames))


def test_ape_x_epsilons_run_from_the_base_to_its_eighth_power():
    algorithm = small_algorithm({"env.id": "games:Probe-v0", "algorithm.epsilon": 0.4, "algorithm.epsilon_spread": 7})
    networks, rank = algorithm.networks().requires_grad_(False), np.repeat([0, 1 / 7, 1], 20_000)
    networks["q"].head.bias[0] = 1000
    situation = Situation(np.zeros((len(rank), 1, 1), np.float32), None, rank > 1)
    actions = algorithm.policy(networks, Explore(np.random.default_rng(0), rank)).act(situation, 0).action
    assert (2 * actions.reshape(3, -1).mean(1)).tolist() == pytest.approx([0.4, 0.16, 0.4**8], abs=0.015)


@pytest.mark.parametrize(
    "switches",
    [
        {"target_period": 0, "dueling": False, "n_step": 1},
        SWITCHES | {"action_gap": 0.5, "histogram_sigma": 0.75, "value_rescaling": True},
        SWITCHES,
    ],
    ids=["none", "all", "rainbow"],
)
@pytest.mark.slow
def test_it_learns_a_masked_game_and_never_plays_an_illegal_action(tmp_path, switches):
    changes = {
        "env.id": "games:Masked-v0",
        "stop.updates": 700,
        "algorithm.gamma": 0.5,
        "algorithm.hidden": [32],
    }
    changes |= {"learner.learning_rate.start": 1e-2, "algorithm.epsilon": 0.9, "learner.batch_size": 32}
    run = train_small(tmp_path, changes | {f"algorithm.{name}": value for name, value in switches.items()})
    assert evaluate(run.path, "latest", 100, 0)["mean_return"] == 4  # random play: 2
    assert repertory.load(run).act([1, 0, 1, 0, 1], action_mask=[1, 0, 0, 0]) == 0


@pytest.mark.parametrize("dueling", [False, True])
def test_a_distribution_starts_near_a_value_of_zero_wherever_its_support_lies(dueling):
    changes = {"categorical": True, "dueling": dueling, "value_min": 0, "value_max": 50}
    network = small_algorithm({"algorithm": changes}).networks()["q"]
    assert network.values(network(torch.zeros(1, 1, 4))).max() < 4
