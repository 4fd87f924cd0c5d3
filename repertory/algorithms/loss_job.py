"""A ready-made job for a user's algorithm: one batch, one loss, one optimizer."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.interfaces.job import Context, Outcome, Read
from protocol.tables import Batch
from repertory.networks.bodies import Body, BodySettings


class LossJob:
    """Minimises `loss(data, context)`. Checkpoints also hold the `kept` modules, such as a target network.

    The optimizers follow the `BodySettings` that built the network's body. Without a body, Adam trains it all.
    Unlike an `Update`'s, its `loss` may change things and read values back to the host.
    """

    def __init__(
        self, network: nn.Module, read: Read, loss: Callable[[dict[str, Tensor], Context], Tensor], **kept: nn.Module
    ) -> None:
        self._loss = loss
        self._optimizers = _optimizers(network)
        self.reads = {"batch": read}
        self.state: dict[str, nn.Module | Optimizer] = {**kept, **self._optimizers}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        loss = self._loss(batches["batch"].data, context)
        context.optimize(loss, *self._optimizers.values())
        return Outcome({"loss": loss})


def _optimizers(network: nn.Module) -> dict[str, Optimizer]:
    """Muon, if the settings turn it on, takes the dense layers of every body in `network`."""
    bodies = [module for module in network.modules() if isinstance(module, Body)]
    settings = bodies[0].settings if bodies else BodySettings()
    return settings.optimizers(network, [layer for body in bodies for layer in body])
