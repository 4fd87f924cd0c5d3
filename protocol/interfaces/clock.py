"""Schedules as tensors, for the functions that must not depend on a Python number that changes."""

import torch
from torch import Tensor

from protocol.settings import Schedule


class Clock:
    """Keeps one tensor on `device` for each schedule that it is asked for, and changes those in place."""

    def __init__(self, device: torch.device, progress: float = 0.0) -> None:
        self.device = device
        self.progress = progress
        self._values: dict[Schedule, Tensor] = {}

    def at(self, schedule: Schedule) -> Tensor:
        """The schedule's present value, as a scalar."""
        if schedule not in self._values:
            self._values[schedule] = torch.full((), schedule.at(self.progress), device=self.device)
        return self._values[schedule]

    def set(self, progress: float) -> None:
        """Move every schedule to this fraction of the run's budget."""
        if progress != self.progress:
            self.progress = progress
            for schedule, value in self._values.items():
                value.fill_(schedule.at(progress))
