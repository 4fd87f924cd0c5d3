"""What all jobs share: the device, precision, learning rate, clipping and the sum over learners."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from learner.group import Group
from protocol.algorithm import Job, Outcome
from protocol.devices import has_bfloat16, subnormals_as_zero
from protocol.messages import WeightsInfo
from protocol.settings import LearnerSettings
from protocol.tables import Batch
from protocol.transport.packing import Array


class DivergedError(ArithmeticError):
    """A loss, a gradient or a weight is NaN or infinite."""


class TrainingContext:
    """Nothing here waits for the device, except `check_finite`."""

    def __init__(self, settings: LearnerSettings, device: torch.device, group: Group | None = None) -> None:
        self.updates, self.env_steps, self.progress, self.weights_version = 0, 0, 0.0, 0
        self.share = 1.0  # of the whole batch, that this learner holds
        self._group = group
        self.device = device
        self.mixed = settings.precision == "bfloat16" or (settings.precision == "auto" and has_bfloat16(device))
        self._settings = settings
        self._unchecked: list[tuple[int, Tensor]] = []

    @property
    def info(self) -> WeightsInfo:
        return WeightsInfo(self.weights_version, self.updates, self.env_steps, self.progress)

    @property
    def learning_rate(self) -> float:
        return self._settings.learning_rate.at(self.progress)

    def run(self, job: Job, batches: Mapping[str, Batch[Tensor]]) -> Outcome:
        # No cache of cast weights: a job may use a network again after stepping it.
        precision = torch.autocast(self._autocast_device, torch.bfloat16, enabled=self.mixed, cache_enabled=False)
        with precision, subnormals_as_zero():
            outcome = job.step(batches, self)
        self.updates += 1
        return outcome

    @property
    def _autocast_device(self) -> str:
        return "cuda" if self.device.type == "cuda" else "cpu"

    def optimize(self, loss: Tensor, *optimizers: Optimizer) -> None:
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"]]
        for parameter in parameters:
            parameter.grad = None
        for group in groups:
            group["lr"], group["mixed"] = self.learning_rate, self.mixed
        with torch.autocast(self._autocast_device, enabled=False):
            if self._group:
                (loss * self.share).backward()
                self._group.all_reduce([parameter.grad for parameter in parameters if parameter.grad is not None])
            else:
                loss.backward()
            watched = loss.detach().float()
            if limit := self._settings.max_grad_norm:
                foreach = self.device.type in ("cpu", "cuda")
                watched = watched + torch.nn.utils.clip_grad_norm_(parameters, limit, foreach=foreach)
            for optimizer in optimizers:
                optimizer.step()
        self._unchecked.append((self.updates + 1, watched))

    def check_finite(self, weights: Mapping[str, Tensor]) -> None:
        """Called before weights leave the learner."""
        unchecked, self._unchecked = self._unchecked, []
        if unchecked:
            finite = torch.stack([value for _, value in unchecked]).isfinite().tolist()
            if not all(finite):
                raise DivergedError(
                    f"the loss or its gradient is not finite at step {unchecked[finite.index(False)][0]}"
                )
        for name, tensor in weights.items():
            if not np.isfinite(tensor.sum().item()):
                raise DivergedError(f"{name} is not finite at step {self.updates}")

    def to_device(self, batch: Batch[Array]) -> Batch[Tensor]:
        return Batch(
            data={name: self._tensor(array) for name, array in batch.data.items()},
            mask={name: self._tensor(array) for name, array in batch.mask.items()},
            probability=self._tensor(batch.probability),
            ids=batch.ids,
            table_size=batch.table_size,
            sweep_end=batch.sweep_end,
            lengths=batch.lengths,
            least_probability=batch.least_probability,
        )

    def _tensor(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        # From pinned memory the copy is only queued, so the next batch is unpacked while the GPU works.
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)
