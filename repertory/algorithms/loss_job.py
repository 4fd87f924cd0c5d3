"""A ready-made job for a user's algorithm: one batch, one loss, one optimizer."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.algorithm import Context, Outcome, Read
from protocol.tables import Batch
from repertory.networks.optimizers import optimizers_for


class LossJob:
    """Minimises `loss(data, context)` with Adam. Checkpoints also hold the `kept` modules, such as a target network."""

    def __init__(
        self, network: nn.Module, read: Read, loss: Callable[[dict[str, Tensor], Context], Tensor], **kept: nn.Module
    ) -> None:
        self._loss = loss
        self._optimizers = optimizers_for(network, hidden=[], muon=0)
        self.reads = {"batch": read}
        self.state: dict[str, nn.Module | Optimizer] = {**kept, **self._optimizers}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        loss = self._loss(batches["batch"].data, context)
        context.optimize(loss, *self._optimizers.values())
        return Outcome({"loss": loss})
