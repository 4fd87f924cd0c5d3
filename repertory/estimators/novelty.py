"""Episodic novelty: which observations of an unroll are new in their episode (Henaff et al., 2023)."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

REMEMBERED_STEPS = 128


def fingerprints(frames: Iterable[Tensor]) -> Tensor:
    """[batch, time]: one number for each observation, from its parts, each [batch, time, ...]."""
    values = torch.cat([part.flatten(2).float() for part in frames], 2)
    weights = torch.arange(2, values.shape[2] + 2, device=values.device).sqrt().sin()  # no sum of some equals another
    return (values * weights).sum(2, dtype=torch.float64)


def first_visits(fingerprint: Tensor, first: Tensor) -> Tensor:
    """[batch, time]: True where none of the episode's REMEMBERED_STEPS rows before has the same `fingerprint`.

    first: [batch, time], True at an episode's start.
    """
    span = min(REMEMBERED_STEPS, fingerprint.shape[1])
    keys = fingerprint + first.cumsum(1)
    earlier = functional.pad(keys, (span, 0), value=torch.inf).unfold(1, span, 1)[:, :-1]
    return (earlier != keys[..., None]).all(2)
