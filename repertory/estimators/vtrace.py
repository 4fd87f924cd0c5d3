"""V-trace (Espeholt et al., 2018, section 4)."""

import torch
from torch import Tensor


def vtrace(
    value: Tensor, reward: Tensor, discount: Tensor, ratio: Tensor, rho_max: float, c_max: float, lambda_: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The value targets and the policy gradient's weights, each [batch, time].

    value: [batch, time + 1]. reward, discount, ratio: [batch, time]. `discount` includes gamma, and `ratio` is the
    learner's probability of the action over the actor's. Give an episode's `last` row a ratio of 0: the step before
    then goes on from that row's own value, and nothing crosses into the next episode.
    """
    rho, carry = ratio.clamp(max=rho_max), lambda_ * ratio.clamp(max=c_max) * discount
    error = reward + discount * value[:, 1:] - value[:, :-1]
    corrections = [torch.zeros_like(value[:, 0])]  # v_s - V(x_s), from the end backwards
    for delta, carried in zip(reversed((rho * error).unbind(1)), reversed(carry.unbind(1)), strict=True):
        corrections.append(delta.addcmul(carried, corrections[-1]))
    correction = torch.stack(corrections[::-1], 1)
    return value[:, :-1] + correction[:, :-1], rho * (error + lambda_ * discount * correction[:, 1:])
