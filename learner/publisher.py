"""What only the first learner does: publish weights, write checkpoints and keep the log."""

import time
from contextlib import suppress

import numpy as np
import safetensors.torch
from torch import nn

from learner.checkpoints import Checkpoints
from learner.context import TrainingContext
from learner.log import LearnerLog
from protocol.formats.checkpoint import Counters, on_host
from protocol.messages import PutWeights, ServerStatus, Status, WeightsInfo
from protocol.role import RoleContext
from protocol.settings import LearnerSettings
from protocol.transport.channel import Channel, Ticket
from protocol.transport.wire import Message


class Publisher:
    """It publishes at once, so that actors can open the gate."""

    def __init__(
        self,
        settings: LearnerSettings,
        role_context: RoleContext,
        networks: nn.Module,
        checkpoints: Checkpoints,
        context: TrainingContext,
        channel: Channel,
        saved: Counters,
    ) -> None:
        self.log = LearnerLog(role_context, context, settings.log_seconds, saved.best_return)
        self.swept = False  # a pass has ended since the last publication
        self._settings, self._networks, self._checkpoints = settings, networks, checkpoints
        self._context, self._channel = context, channel
        self._saved, self._saved_at = saved, time.monotonic()
        self._publish()

    def poll(self) -> None:
        updates, every = self._context.updates, self._settings.publish_every
        if self._putting.reply is not None:
            restarted = self._putting.reply.header.epoch != self._channel.epoch  # so it has no weights
            if restarted or (updates >= self._published + every if every else self.swept):
                self._publish()
        if updates > self._saved.updates and time.monotonic() > self._saved_at + self._settings.checkpoint_seconds:
            self._save()

    def _publish(self) -> None:
        if self._context.updates and not self._saved.updates:
            self._save()  # or a restart would take the actors back to untrained weights
        weights = on_host(self._networks.state_dict())
        self._context.check_finite(weights)
        self._published, self.swept = self._context.updates, False
        data = np.frombuffer(safetensors.torch.save(weights), np.uint8)
        self._putting: Ticket = self._channel.send(PutWeights(self._context.info), {"weights": data}, self._on_put)

    def _on_put(self, reply: Message) -> None:
        self._context.weights_version = reply.body(WeightsInfo).version

    def _save(self) -> None:
        context = self._context
        context.check_finite(self._networks.state_dict())
        self._saved = Counters(
            context.info, context.updates, context.env_steps, self._saved.saves + 1, self.log.best_return
        )
        self._checkpoints.save(self._saved)
        self._saved_at = time.monotonic()

    def close(self, server: ServerStatus | None) -> None:
        if self._context.updates > self._saved.updates:
            self._save()
        # The last heartbeat's counts may be half a second old, which in a short run is all of it.
        asked = self._channel.send(Status())
        with suppress(TimeoutError):
            self._channel.wait(asked.answered, patience=1.0)
        self.log.write_if_due(asked.reply.body(ServerStatus) if asked.reply else server, last=True)
