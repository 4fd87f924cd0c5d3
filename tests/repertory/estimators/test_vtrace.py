import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from repertory.estimators.vtrace import vtrace

GAMMA = 0.9
numbers = st.floats(-3, 3)
# A step is its value, reward and ratio. An episode is its steps, whether it terminates, and its final value.
steps = st.lists(st.tuples(numbers, numbers, st.floats(0.01, 3)), min_size=1, max_size=5)
episodes = st.lists(st.tuples(steps, st.booleans(), numbers), min_size=1, max_size=3)


def papers_sum(values, rewards, ratios, rho_max, c_max, lambda_):
    """Equation 1, for one trajectory. `values` ends with that of the state after it."""
    return [
        values[s]
        + sum(
            GAMMA ** (t - s)
            * math.prod(lambda_ * min(c_max, ratios[i]) for i in range(s, t))
            * min(rho_max, ratios[t])
            * (rewards[t] + GAMMA * values[t + 1] - values[t])
            for t in range(s, len(rewards))
        )
        for s in range(len(values))
    ]


def traced(rows, *limits):
    value, reward, discount, ratio = torch.tensor(rows, dtype=torch.float64).T[:, None]
    return [part[0].tolist() for part in vtrace(value, reward[:, :-1], discount[:, :-1], ratio[:, :-1], *limits)]


@given(episodes, st.integers(0, 4), st.sampled_from([0.5, 1, 2]), st.sampled_from([0.5, 1]), st.sampled_from([0.8, 1]))
def test_it_equals_the_papers_sum_over_each_episode_of_an_unroll(episodes, cut, rho_max, c_max, lambda_):
    rows, targets, advantages = [], {}, {}
    for number, (played, terminates, final) in enumerate(episodes, 1):
        if number == len(episodes) and cut < len(played):  # the unroll ends in mid-episode
            played, terminates, final = played[:cut], False, played[cut][0]
        values = [*(step[0] for step in played), 0 if terminates else final]
        plain = papers_sum(values, [step[1] for step in played], [step[2] for step in played], rho_max, c_max, lambda_)
        for s, (value, reward, ratio) in enumerate(played):
            following = lambda_ * plain[s + 1] + (1 - lambda_) * values[s + 1]
            targets[len(rows)], advantages[len(rows)] = (
                plain[s],
                min(rho_max, ratio) * (reward + GAMMA * following - value),
            )
            rows.append((value, reward, 0 if terminates and s == len(played) - 1 else GAMMA, ratio))
        targets[len(rows)], advantages[len(rows)] = final, 0
        rows.append((final, 0, 0, 0))
    if len(rows) > 1:
        for ours, theirs in zip(traced(rows, rho_max, c_max, lambda_), (targets, advantages), strict=True):
            assert ours == pytest.approx(list(theirs.values())[:-1], abs=1e-9)


def test_on_policy_it_is_the_n_step_return_with_the_reward_of_the_unrolls_last_step():
    assert traced([(7, 0, 0.5, 1), (9, 0, 0.5, 1), (5, 4, 0.5, 1), (8, 0, 0, 0)], 1, 1)[0] == [2, 4, 8]


def test_one_terminal_step_is_scaled_by_its_ratio():
    assert traced([(0, 1, 0, 0.2 / 0.8), (10, 0, 0, 0)], 1, 1)[0] == [0.25]


@pytest.mark.parametrize(("discount", "target"), [(0.9, 10), (0, 1)])
def test_only_a_truncation_bootstraps_from_the_final_observation(discount, target):
    rows = [(0, 1, discount, 1), (10, 0, 0, 0), (-100, 100, 0.9, 1), (-100, 0, 0, 0)]
    assert traced(rows, 1, 1)[0][0] == target
