"""V-trace (Espeholt et al., 2018, section 4): off-policy value targets and advantages."""

import torch
from torch import Tensor


def vtrace(
    value: Tensor, reward: Tensor, discount: Tensor, ratio: Tensor, rho_max: float, c_max: float, lambda_: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return the value targets v_s and the policy gradient's advantages, each [batch, time].

    value: [batch, time + 1]. reward, discount, ratio: [batch, time]. `discount` includes gamma. `ratio` is the
    importance ratio: the learner's probability of the action over the actor's. The advantages are already multiplied
    by the clipped ratio rho.

    Give an episode's `last` row a ratio of 0. The step before it then bootstraps from that row's own value, and no
    trace crosses into the next episode.
    """
    rho = ratio.clamp(max=rho_max)
    trace_coefficient = lambda_ * ratio.clamp(max=c_max) * discount  # the paper's gamma * c_s
    td_error = reward + discount * value[:, 1:] - value[:, :-1]
    delta = rho * td_error

    corrections = [torch.zeros_like(value[:, 0])]  # v_s - V(x_s), from the last step backwards
    for step in reversed(range(reward.shape[1])):
        corrections.append(delta[:, step].addcmul(trace_coefficient[:, step], corrections[-1]))
    correction = torch.stack(corrections[::-1], 1)

    value_target = value[:, :-1] + correction[:, :-1]
    pg_advantage = rho * (td_error + lambda_ * discount * correction[:, 1:])
    return value_target, pg_advantage
