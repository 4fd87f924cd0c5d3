"""Targets and weights, as pure batched functions."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from protocol.tables import Batch, Chunks
from protocol.transport.packing import Array


def n_step(reward: Tensor, discount: Tensor, last: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Fold a window of rows into one step: the target is `total + carry * value(row n)`.

    reward, discount, last: [batch, n], clipped at the episode's `last` row, which adds and discounts nothing.
    Returns total and carry, each [batch].
    """
    carried = torch.where(last, 1.0, gamma * discount).cumprod(1)
    return reward[:, 0] + (reward[:, 1:] * carried[:, :-1]).sum(1), carried[:, -1]


def played_targets(
    chunks: Chunks, steps: int, n_step_terms: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]], values: Array
) -> Array:
    """Each played row's n-step target, from the `values` that its actor computed anyway. `fold` is as `n_step`."""
    window = chunks.ahead(steps)
    total, bootstrap_discount = n_step_terms(
        *(torch.from_numpy(chunks.rows[name][window[:, :-1]]) for name in ("reward", "discount", "last"))
    )
    return np.asarray(total.numpy() + bootstrap_discount.numpy() * values[window[:, -1]])


def best_legal(values: Tensor, legal: Tensor | None) -> Tensor:
    """values, legal: [batch, actions]. Returns [batch]; action 0 where none is legal."""
    return (values if legal is None else values.masked_fill(~legal, -torch.inf)).argmax(1)


def project(probabilities: Tensor, values: Tensor, support: Tensor) -> Tensor:
    """Share each value's probability between its two nearest atoms (Bellemare et al., 2017, algorithm 1).

    probabilities, values: [batch, k]. support: [atoms], evenly spaced. Returns [batch, atoms].
    """
    top = len(support) - 1
    position = ((values - support[0]) * (top / (support[-1] - support[0]))).clamp(0, top)
    # NaN must reach the loss, where it is reported, and not become an index.
    lower = position.nan_to_num().floor().clamp(max=top - 1)
    upper_share = probabilities * (position - lower)
    projected = probabilities.new_zeros(len(values), len(support))
    projected.scatter_add_(1, lower.long(), probabilities - upper_share)
    return projected.scatter_add_(1, lower.long() + 1, upper_share)


def importance_weights(batch: Batch[Tensor], beta: float) -> Tensor:
    """Undo prioritized sampling (Schaul et al., 2016, section 3.4), scaled so the draw's largest is 1."""
    return (((batch.least_probability or batch.probability.min()) / batch.probability) ** beta).float()
