"""The targets of MuZero's K unrolled steps, for a whole batch of windows at once."""

from typing import NamedTuple

from torch import Tensor

from repertory.estimators.targets import n_step


class Targets(NamedTuple):
    """Targets, and the masks of their losses. In a [batch, K] field, column k is the move from step k to step k + 1."""

    value: Tensor  # [batch, K + 1], for the player to move at that step
    reward: Tensor  # [batch, K]
    mover_changes: Tensor  # [batch, K]: True where the other player moves next
    value_mask: Tensor  # [batch, K + 1], for values and rewards: False from a truncation on
    policy_mask: Tensor  # [batch, K + 1]: True where a move was searched and played
    mover_mask: Tensor  # [batch, K], for `mover_changes`: True where the game continued after the move


def unroll_targets(
    reward: Tensor, discount: Tensor, last: Tensor, search_value: Tensor, unroll: int, gamma: float
) -> Targets:
    """Compute the targets of `unroll` (K) steps. Each value is an n-step return that bootstraps from `search_value`.

    Each tensor is [batch, K + n + 1]. A window that passes its episode's end repeats the `last` row.
    After a termination the state is absorbing: values and rewards are trained towards 0.
    """
    td_steps = reward.shape[1] - unroll - 1

    def windows(rows: Tensor) -> Tensor:
        """The n rows that start at each unrolled step: [batch * (K + 1), n]."""
        return rows[:, :-1].unfold(1, td_steps, 1).flatten(0, 1)

    terms = n_step(windows(reward), windows(discount), windows(last), gamma)
    reward_sum, bootstrap_discount = (term.view(-1, unroll + 1) for term in terms)
    played = ~last[:, : unroll + 1]
    terminated = ((discount == 0) & ~last).any(1, keepdim=True)
    return Targets(
        value=(reward_sum + bootstrap_discount * search_value[:, td_steps:]) * played,
        reward=reward[:, :unroll],
        mover_changes=discount[:, :unroll] < 0,
        value_mask=played | terminated,
        policy_mask=played,
        mover_mask=discount[:, :unroll] != 0,
    )
