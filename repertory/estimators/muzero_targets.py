"""What MuZero's unrolled steps should predict, for a whole batch of windows at once."""

from typing import NamedTuple

from torch import Tensor

from repertory.estimators.targets import n_step


class Targets(NamedTuple):
    """Column k of `reward`, `mover_changes` and `turn` is about the move from step k to step k + 1."""

    value: Tensor  # [batch, K + 1], to the mover at that step
    reward: Tensor  # [batch, K]
    mover_changes: Tensor  # [batch, K]
    known: Tensor  # [batch, K + 1]: where value and reward count, which is not after a truncation
    played: Tensor  # [batch, K + 1]: where a move was searched and made, so that the policy counts
    turn: Tensor  # [batch, K]: where the game went on, so that `mover_changes` counts


def unroll_targets(
    reward: Tensor, discount: Tensor, last: Tensor, searched: Tensor, unroll: int, gamma: float
) -> Targets:
    """Each argument is [batch, K + n + 1], clipped at the episode's `last` row. `searched` has the search's values.

    After a termination the state is absorbing: its values and rewards are 0, and known.
    """
    td_steps = reward.shape[1] - unroll - 1
    terminated = ((discount == 0) & ~last).any(1, keepdim=True)
    rewards, discounts, lasts = (rows[:, :-1].unfold(1, td_steps, 1).flatten(0, 1) for rows in (reward, discount, last))
    total, bootstrap_discount = (part.view(-1, unroll + 1) for part in n_step(rewards, discounts, lasts, gamma))
    played = ~last[:, : unroll + 1]
    value = (total + bootstrap_discount * searched[:, td_steps:]) * played
    moves = discount[:, :unroll]
    return Targets(value, reward[:, :unroll], moves < 0, played | terminated, played, moves != 0)
