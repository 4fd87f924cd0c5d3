"""Networks that follow another: DQN's and SAC's targets, and self-play's averages."""

from copy import deepcopy
from itertools import chain
from typing import TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


def frozen_copy(network: M) -> M:
    """A copy that is never trained: it takes no gradient, and is in evaluation mode."""
    return deepcopy(network).requires_grad_(False).eval()


@torch.no_grad()
def follow(slow: nn.Module, fast: nn.Module, rate: float = 1.0) -> None:
    """Move the weights and the statistics of `slow` by the fraction `rate` of the way to those of `fast`."""
    tensors = (chain(network.parameters(), network.buffers()) for network in (slow, fast))
    for own, other in zip(*tensors, strict=True):
        if rate < 1 and own.is_floating_point():
            own.lerp_(other, rate)
        else:
            own.copy_(other)
