"""n-step returns, the categorical targets, and the importance weights of prioritized replay."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from protocol.tables import Batch, Chunks
from protocol.transport.packing import Array

NStepTerms = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # `n_step`, with its gamma bound


def n_step(reward: Tensor, discount: Tensor, last: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the two terms of the n-step target `reward_sum + bootstrap_discount * value(row n)`, each [batch].

    reward, discount, last: [batch, n]. A window that passes its episode's end repeats the `last` row, which adds no
    reward and no discount.
    """
    cumulative_discount = torch.where(last, 1.0, gamma * discount).cumprod(1)
    reward_sum = reward[:, 0] + (reward[:, 1:] * cumulative_discount[:, :-1]).sum(1)
    return reward_sum, cumulative_discount[:, -1]


def n_step_in_sequences(
    reward: Tensor, discount: Tensor, last: Tensor, steps: int, n_step_terms: NStepTerms
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `n_step_terms` for each step of sequences that may span episodes, and the row that it bootstraps from.

    reward, discount, last: [batch, time + steps]. Each result is [batch, time]. The row is `steps` ahead, or the
    episode's `last` row if that comes sooner.
    """
    batch, time = len(last), last.shape[1] - steps
    rows = [torch.arange(time, device=last.device).expand(batch, time)]
    for _ in range(steps):
        rows.append(rows[-1] + ~last.gather(1, rows[-1]))
    window = torch.stack(rows[:-1], -1).flatten(1)
    reward, discount, last = (column.gather(1, window).view(-1, steps) for column in (reward, discount, last))
    reward_sum, bootstrap_discount = n_step_terms(reward, discount, last)
    return reward_sum.view(batch, time), bootstrap_discount.view(batch, time), rows[-1]


def actor_targets(chunks: Chunks, steps: int, n_step_terms: NStepTerms, values: Array) -> Array:
    """Return the n-step target of each row of `chunks`, [rows], from which an actor computes initial priorities.

    `values`, [rows], are the estimates that the actor made while acting, so no further network call is needed.
    """
    window = chunks.ahead(steps)
    reward, discount, last = (
        torch.from_numpy(chunks.rows[name][window[:, :-1]]) for name in ("reward", "discount", "last")
    )
    reward_sum, bootstrap_discount = n_step_terms(reward, discount, last)
    return np.asarray(reward_sum.numpy() + bootstrap_discount.numpy() * values[window[:, -1]])


def best_legal(values: Tensor, legal: Tensor | None) -> Tensor:
    """Return the legal action of highest value, [batch], or 0 where none is legal. values, legal: [batch, actions]."""
    if legal is not None:
        values = values.masked_fill(~legal, -torch.inf)
    return values.argmax(1)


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


def gaussian_histogram(mean: Tensor, support: Tensor, sigma: float) -> Tensor:
    """The mass of a Gaussian around `mean`, [batch], in each atom's bin (HL-Gauss: Imani and White, 2018).

    support: [atoms], evenly spaced. `sigma` is in units of that spacing. Returns [batch, atoms].
    """
    position = ((mean - support[0]) / (support[1] - support[0])).clamp(0, len(support) - 1)
    edges = torch.arange(len(support) + 1, device=support.device) - 0.5
    masses = ((edges - position[:, None]) / (sigma * 2**0.5)).erf().diff()
    return masses / masses.sum(1, keepdim=True)


def importance_weights(batch: Batch[Tensor], beta: float) -> Tensor:
    """Return the weights, [batch], that correct for prioritized sampling (Schaul et al., 2016, section 3.4).

    The least likely item of the whole draw gets weight 1, even when the draw is split between several learners.
    """
    least_probability = batch.least_probability or batch.probability.min()
    return ((least_probability / batch.probability) ** beta).float()
