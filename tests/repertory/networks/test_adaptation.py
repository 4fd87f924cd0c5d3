"""PPO's horizon and its novelty, by values worked out by hand."""

import pytest
import torch

from learner.update import TrainingContext
from protocol.settings import LearnerSettings
from repertory.estimators.novelty import fingerprints, first_visits
from repertory.networks.adaptation import PATIENT_UPDATES, Horizon, Novelty

CONTEXT = TrainingContext(LearnerSettings(), torch.device("cpu"))


def test_an_observation_is_new_once_in_each_episode():
    observations = torch.eye(3)[torch.tensor([[0, 1, 0, 2, 1, 1, 0, 1]])]
    first = torch.arange(8)[None] == 5
    assert first_visits(fingerprints([observations]), first)[0].tolist() == [1, 1, 0, 1, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("rewards", "terminates", "rarity"),
    [((0, 0), True, 1), ((-1, -1), False, 1), ((1, 1), True, 15 / 16), ((-1, 20), False, 15 / 16)],
)
def test_rewards_are_rare_while_few_unrolls_have_one_that_tells_actions_apart(rewards, terminates, rarity):
    """One unroll in eight has these two rewards and then its `last` row."""
    data = {"reward": torch.full((8, 3), float(rewards[0])), "discount": torch.ones(8, 3)}
    data["last"] = torch.zeros(8, 3, dtype=torch.bool)
    data["reward"][0], data["discount"][0, 1], data["last"][0, 2] = torch.tensor([*rewards, 0]), not terminates, True
    counter = Novelty()
    counter.update(data, CONTEXT)
    assert counter.rarity.item() == 0, "chance gets its turn first"
    counter.waited.fill_(PATIENT_UPDATES)
    assert counter.rarity.item() == rarity


@pytest.mark.parametrize(
    ("length", "first_value", "gamma"),
    [(1000, 30, 0.9999), (1000, 4, 0.99), (1000, -30, 0.99), (100, 40, 0.99)],
    ids=["early gain", "even", "early cost", "short episodes"],
)
def test_the_horizon_becomes_ten_episodes_once_their_starts_are_worth_too_much(length, first_value, gamma):
    """Each episode scores 40, which spread over 1,000 steps is worth 4 at its start."""
    horizon, data = Horizon(), episodes(length, 40 / length)
    horizon.update(data["first"] * first_value, torch.tensor(5.0), data, CONTEXT)
    assert horizon.gamma.item() == pytest.approx(0.99), "it must hold for longer than an episode"
    horizon.update(data["first"] * first_value, torch.tensor(5.0), data, CONTEXT)
    assert horizon.gamma.item() == pytest.approx(gamma)


@pytest.mark.parametrize(
    ("last_value", "terminates", "gamma"),
    [(4, False, 0.9995), (5, False, 0.99), (-15, False, 0.99), (4, True, 0.99)],
    ids=["little is left", "more is left", "losses are left", "terminated"],
)
def test_episodes_that_are_cut_short_show_it_by_their_last_values(last_value, terminates, gamma):
    """A start is worth 14, which is hardly more than an even share of the score."""
    horizon, data = Horizon(), episodes(201, 0.14)
    data["played"][:, -1], data["discount"][:, -2] = 0, float(not terminates)
    value = data["first"] * 14.0
    value[:, -1] = last_value
    for _ in range(2):
        horizon.update(value, torch.tensor(4.0), data, CONTEXT)
    assert horizon.gamma.item() == pytest.approx(gamma)


def test_starts_that_merely_cost_less_than_the_rest_do_not_lengthen_it():
    horizon, data = Horizon(), episodes(1000, -0.2)
    for _ in range(3):
        horizon.update(data["first"] * 1.0, torch.tensor(5.0), data, CONTEXT)
    assert not horizon.lengthened


def episodes(length, reward):
    first = (torch.arange(length + 1) == 1).expand(16, -1)
    ones = torch.ones(first.shape)
    return {"first": first, "played": ones, "discount": ones.clone(), "reward": reward * ones}


@pytest.mark.parametrize(
    ("lengths", "gamma", "lambda_"),
    [
        ((20, 300), 1 - 1 / 150, 1 - 1 / 15),
        ((20, 1000, 20), 0.995, 0.95),
        ((500, 1000), 0.99, 0.9),
        ((20, 90), 0.99, 0.9),
    ],
    ids=["half the length", "it never falls", "long from the start", "still short"],
)
@pytest.mark.parametrize("terminate", [True, False])
def test_the_horizon_follows_episodes_that_grow_unless_they_were_only_truncated(lengths, gamma, lambda_, terminate):
    horizon = Horizon()
    for length in lengths:
        horizon.sums.zero_()
        data = episodes(length, 1)
        data["discount"][:, -1] = float(not terminate)
        horizon.update(0 * data["reward"], torch.tensor(5.0), data, CONTEXT)
    expected = (gamma, lambda_) if terminate else (0.99, 0.9)
    assert (horizon.gamma.item(), horizon.gae_lambda.item()) == pytest.approx(expected)


@pytest.mark.parametrize(("terminates", "level"), [(False, 10_000), (True, 1 / (1 - 0.9999 * 0.999))])
def test_under_a_long_horizon_values_move_at_once_to_the_level_of_their_rewards(terminates, level):
    """Each step pays 1, and all values are 0."""
    horizon, data = Horizon(), episodes(1000, 1)
    data["discount"] = (torch.arange(1001) != 999).expand(16, -1).float() if terminates else data["discount"]
    value = torch.zeros(16, 1001)
    horizon.update(value, torch.tensor(5.0), data, CONTEXT)
    assert horizon.level_error(value, data, CONTEXT) == 0
    horizon.steps.fill_(10_000)
    assert horizon.level_error(value, data, CONTEXT).item() == pytest.approx(level, rel=1e-3)
    assert horizon.level_error(value + level, data, CONTEXT).item() == pytest.approx(0, abs=2e-3 * level)
