from types import SimpleNamespace

import pytest
import torch

from actors.environments.trial import describe
from protocol.formats.spaces import Reading
from protocol.interfaces.inputs import Parts, network_input
from protocol.settings import EnvSettings
from repertory.networks.distributions import Categorical, Gaussian, MultiHead
from repertory.networks.normalizers import ObservationNormalizer, RewardNormalizer
from repertory.networks.statistics import RowStandardizer, RunningMoments, Standardizer
from repertory.networks.support import Support

ALONE = SimpleNamespace(sum_over_learners=lambda tensor: tensor, max_over_learners=lambda tensor: tensor)


def test_moments_of_several_batches_are_those_of_all_their_values_even_far_from_zero():
    values = 1e5 + torch.randn(300, 2, generator=torch.Generator().manual_seed(0))
    moments = RunningMoments(2)
    for batch in values.split(100):
        moments.update(batch, ALONE)
    assert moments.mean.tolist() == pytest.approx(values.double().mean(0).tolist(), abs=0.05)
    assert moments.variance.tolist() == pytest.approx(values.double().var(0, correction=0).tolist(), rel=0.01)


def standardised(batches, readings, dtype=torch.float32):
    standardizer = Standardizer(1, dtype=dtype)
    for batch in batches:
        standardizer.update(torch.tensor(batch, dtype=dtype)[:, None], ALONE)
    return standardizer(torch.tensor(readings, dtype=dtype)[:, None])[:, 0].tolist()


@pytest.mark.parametrize(("unit", "offset"), [(1e-30, 0), (1e-9, 0), (1, 293), (1e30, 0), (1, 1.8e9)])
def test_standardised_values_are_the_same_in_any_units(unit, offset):
    values = [offset + unit * value for value in (1, 1, 3, 3, 3, 3, 5, 5)]
    dtype = torch.float64 if offset > 1e6 else torch.float32
    found = standardised([values[3:6], values[:3], values[6:]], values[1::3], dtype)
    assert found == pytest.approx([-(2**0.5), 0, 2**0.5], abs=1e-4)


@pytest.mark.parametrize("sentinels", [[3.4e38], [9999], [-1e30], [-3.4e38, 3.4e38], [5e29, 1e30], [-999, -9999]])
@pytest.mark.parametrize("first", [False, True])
def test_a_sentinel_leaves_the_other_readings_apart(sentinels, first):
    batches = [[1, 2] * 10, sentinels * 20]
    low, high, *far = standardised(batches[::-1] if first else batches, [1, 2, *sentinels])
    assert (low, high) == pytest.approx((-1, 1))
    assert all(10 < abs(value) <= 15 for value in far)


def test_rows_that_age_and_padding_leave_the_other_rows_apart():
    standardizer, present = RowStandardizer(2), torch.arange(300) < 100
    ages = torch.cat([torch.linspace(-1, 1, 80), torch.linspace(50, 500, 20), torch.zeros(200)])
    standardizer.update(torch.stack([ages, (ages > 1).float()], 1), ALONE, present)
    low, high = standardizer(torch.tensor([[-1.0, 0], [1, 1]]))
    assert (high - low).tolist() == pytest.approx([1.6, 2.5], abs=0.1)  # a flag keeps its standard deviation of 0.4


def test_two_rare_values_stay_apart():
    one, two = standardised([[0] * 996 + [1, 1, 2, 2]], [1, 2])
    assert two - one > 0.5


def test_a_rare_large_reward_keeps_its_size_beside_the_others():
    rewards, reward = RewardNormalizer(gamma=0.9), torch.tensor([1e-12] * 999 + [-3e-9])
    rewards.update(reward, torch.zeros(1000), torch.zeros(1000, dtype=torch.bool), ALONE)
    scaled = rewards(reward)
    assert (scaled[-1] / scaled[0]).item() == pytest.approx(-3000)
    assert scaled.square().mean().item() == pytest.approx(1)


def test_the_distribution_that_muzero_learns_has_the_mean_of_its_targets():
    support, targets = Support(300, 41, rescaled=False), torch.tensor([1.0] * 99 + [-250])
    logits = torch.zeros(41, requires_grad=True)
    support.loss(logits.expand(100, 41), targets).mean().backward()
    learned = logits.softmax(0) - logits.grad  # the gradient of a cross-entropy is the prediction less the target
    assert support.decode(learned.clamp(min=1e-30).log()).item() == pytest.approx(-1.51, abs=1e-3)


def test_vectors_are_standardised_by_dimension_and_images_by_channel_but_one_hots_stay():
    task = describe(EnvSettings(id="spaces_lab:SpacesCamera-v0"), Reading(indexed=True))
    vectors = torch.tensor([[[100.0, 1, 0, 0]], [[300.0, 0, 1, 0]]])
    images = torch.tensor([[0, 2, 7], [10, 0, 7]], dtype=torch.uint8).view(2, 1, 1, 1, 3).expand(2, 1, 8, 8, 3)
    batch = Parts({"observation": vectors, "observation/camera": images})
    normalizer = ObservationNormalizer(task)
    normalizer.update(batch, ALONE)
    first = normalizer(batch)[0].tensors
    assert first["observation"][0].tolist() == pytest.approx([-1, 1, 0, 0])
    assert first["observation/camera"][0, 0, 0].tolist() == pytest.approx([-1, 1, 0])


def test_an_observation_of_one_hots_alone_has_no_statistics_to_keep():
    task = describe(EnvSettings(id="Taxi-v4"), Reading(indexed=True))
    batch = network_input(task, {"observation": torch.tensor([[[0]], [[499]]], dtype=torch.int32)})
    normalizer = ObservationNormalizer(task)
    normalizer.update(batch, ALONE)
    assert torch.equal(normalizer(batch)[:, 0], torch.eye(500)[[0, 499]])
    assert not normalizer.state_dict()


def test_a_steady_reward_is_scaled_to_a_return_of_one():
    rewards = RewardNormalizer(gamma=0.9)
    last = torch.tensor([False, False, True])
    rewards.update(torch.tensor([50.0, 50, 0]), (~last).float(), last, ALONE)
    assert rewards(torch.tensor(50.0)).item() == pytest.approx(0.1, rel=1e-4)


def test_several_heads_multiply_their_probabilities():
    logits, legal, outputs = torch.arange(7.0)[None], (torch.arange(7) != 6)[None], torch.tensor([[0.5, -1.0]])
    joint = MultiHead(logits, legal, (2, 2, 3), Gaussian(outputs))
    heads = [Categorical(logits[:, span], legal[:, span]) for span in (slice(2), slice(2, 4), slice(4, 7))]
    action = torch.tensor([[0, 1, 0, 0.3]])
    expected = sum(head.log_probability(action[:, index]) for index, head in enumerate(heads))
    torch.testing.assert_close(
        joint.log_probability(action), expected + Gaussian(outputs).log_probability(action[:, 3:])
    )
    torch.testing.assert_close(joint.entropy(), sum(head.entropy() for head in heads) + Gaussian(outputs).entropy())
    assert joint.mode().tolist() == [[1, 1, 1, 0.5]]


def test_the_log_barrier_is_the_divergence_from_uniform_legal_play_and_still_lifts_an_action_that_has_died_out():
    logits, legal = torch.tensor([[0.0, -30, 5, 1, 2]], requires_grad=True), torch.tensor([[1, 1, 0, 1, 1]]).bool()
    uniform = torch.distributions.Categorical(torch.ones(2))
    first, second = (
        torch.distributions.kl_divergence(uniform, torch.distributions.Categorical(logits=logits[:, span]))
        for span in (slice(2), slice(3, 5))
    )
    torch.testing.assert_close(Categorical(logits[:, :3], legal[:, :3]).log_barrier(), first)
    barrier = MultiHead(logits, legal, (3, 2), Gaussian(torch.ones(1, 2))).log_barrier()
    torch.testing.assert_close(barrier, first + second)
    barrier.backward()
    assert logits.grad[0, :3].tolist() == pytest.approx([0.5, -0.5, 0])
