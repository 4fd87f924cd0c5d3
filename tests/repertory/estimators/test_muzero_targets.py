import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from repertory.estimators.muzero_targets import unroll_targets
from repertory.networks.support import Support, squash, unsquash


def targets_of(rewards, discounts, values, unroll, td_steps, gamma):
    """The targets of every item of one episode. `values` has one more entry, for the `last` row."""
    steps = len(rewards)
    window = np.minimum(np.arange(steps)[:, None] + np.arange(unroll + td_steps + 1), steps)
    columns = ([*rewards, 0.0], [*discounts, 0.0], [False] * steps + [True], values)
    return unroll_targets(*(torch.tensor(column)[window] for column in columns), unroll, gamma)


def plain_value(rewards, discounts, values, step, td_steps, gamma):
    value, weight, stop = 0.0, 1.0, min(step + td_steps, len(rewards))
    for later in range(step, stop):
        value += weight * rewards[later]
        weight *= gamma * discounts[later]
    return value + weight * values[stop]


numbers = st.floats(-5, 5, width=32)


@given(
    moves=st.lists(st.tuples(numbers, st.sampled_from([1.0, -1.0]), numbers), min_size=1, max_size=12),
    terminated=st.booleans(),
    final_value=numbers,
    unroll=st.integers(1, 6),
    td_steps=st.integers(1, 6),
    gamma=st.sampled_from([0.0, 0.9, 1.0]),
)
def test_targets_equal_a_plain_reference(moves, terminated, final_value, unroll, td_steps, gamma):
    rewards, discounts, values = map(list, zip(*moves, strict=True))
    values.append(final_value)
    discounts[-1] *= not terminated
    targets = targets_of(rewards, discounts, values, unroll, td_steps, gamma)
    for item in range(len(moves)):
        for k in range(unroll + 1):
            step = item + k
            played = step < len(moves)
            assert (targets.policy_mask[item, k], targets.value_mask[item, k]) == (played, played or terminated)
            value = plain_value(rewards, discounts, values, step, td_steps, gamma) if played else 0
            assert targets.value[item, k] == pytest.approx(value, abs=1e-4)
            if k < unroll:
                assert targets.reward[item, k] == (rewards[step] if played else 0)
                assert targets.mover_mask[item, k] == (played and discounts[step] != 0)
                assert targets.mover_changes[item, k] == (played and discounts[step] < 0)


@pytest.mark.parametrize(("final_discount", "known"), [(0.0, [1, 1, 1, 1, 1]), (1.0, [1, 1, 1, 0, 0])])
def test_rewards_are_zero_after_a_termination_and_masked_after_a_truncation(final_discount, known):
    targets = targets_of([1.0, 2.0, 3.0], [1.0, 1.0, final_discount], [7.0] * 4, 5, 3, 1.0)
    assert (targets.reward[0].tolist(), targets.value_mask[0, :5].tolist()) == ([1, 2, 3, 0, 0], known)


@pytest.mark.parametrize(("final_discount", "values"), [(0.0, [3, 4, 4]), (1.0, [4, 6, 8])])
def test_only_a_truncation_bootstraps_from_the_final_value(final_discount, values):
    targets = targets_of([1.0, 2.0, 4.0], [1.0, 1.0, final_discount], [50.0, 50.0, 50.0, 8.0], 2, 3, 0.5)
    assert targets.value[0].tolist() == targets.value[:, 0].tolist() == values


def test_the_transform_has_the_papers_value_and_inverts():
    assert squash(torch.tensor([-3.0, 3.0])).tolist() == pytest.approx([-1.003, 1.003])
    values = torch.tensor([-1e5, -3, -0.01, 0, 0.5, 300])
    assert unsquash(squash(values)).tolist() == pytest.approx(values.tolist(), rel=1e-5, abs=1e-6)


def test_the_distribution_that_minimises_the_loss_decodes_to_the_target_within_the_limit():
    support, logits = Support(10.0, 9), torch.zeros(3, 9, requires_grad=True)
    support.loss(logits, torch.tensor([-2.5, 0.3, 50.0])).sum().backward()
    shares = (1 / 9 - logits.grad).clamp(min=0)
    assert (shares > 1e-6).sum(1).tolist() == [2, 2, 1]
    assert support.decode(shares.log()).tolist() == pytest.approx([-2.5, 0.3, 10], abs=1e-4)
