"""The duties of the learner of rank 0: publishing weights for the actors, saving checkpoints and logging."""

import time
from contextlib import suppress

import numpy as np
import safetensors.torch
from torch import nn

from learner.checkpoints import Checkpoints
from learner.context import Trainer
from learner.log import LearnerLog
from protocol.formats.checkpoint import Counters, on_host
from protocol.messages import PutWeights, ServerStatus, Status, WeightsInfo
from protocol.role import RoleContext
from protocol.settings import LearnerSettings
from protocol.transport.channel import Channel, Ticket
from protocol.transport.wire import Message


class Publisher:
    """Sends weights to the replay server, and saves checkpoints, each when it is due.

    It first publishes on construction, because actors need weights to collect the first `replay.min_size` items.
    """

    def __init__(
        self,
        settings: LearnerSettings,
        role_context: RoleContext,
        networks: nn.Module,
        checkpoints: Checkpoints,
        trainer: Trainer,
        channel: Channel,
        saved: Counters,
    ) -> None:
        self.log = LearnerLog(role_context, trainer, settings.log_seconds, saved.best_return)
        self.sweep_ended = False  # a pass over a sweep table has ended since weights were last published
        self._settings = settings
        self._networks = networks
        self._checkpoints = checkpoints
        self._context = trainer.context
        self._channel = channel
        self._saved = saved  # the counters in checkpoints/latest
        self._saved_at = time.monotonic()
        self._publish()

    def poll(self) -> None:
        """Publish weights and save a checkpoint, if they are due."""
        if self._publication_due():
            self._publish()
        unsaved = self._context.updates > self._saved.updates
        if unsaved and time.monotonic() > self._saved_at + self._settings.checkpoint_seconds:
            self._save()

    def _publication_due(self) -> bool:
        reply = self._put_request.reply
        if reply is None:  # the last weights are still on their way
            return False
        if reply.header.epoch != self._channel.epoch:  # the server has restarted, and so has no weights
            return True
        if self._settings.publish_every:
            return self._context.updates >= self._published + self._settings.publish_every
        return self.sweep_ended

    def _publish(self) -> None:
        if self._context.updates and not self._saved.updates:
            self._save()  # otherwise a restart would take the actors back to untrained weights
        weights = on_host(self._networks.state_dict())
        self._context.check_finite(weights)
        self._published = self._context.updates
        self.sweep_ended = False
        arrays = {"weights": np.frombuffer(safetensors.torch.save(weights), np.uint8)}
        self._put_request: Ticket = self._channel.send(PutWeights(self._context.info), arrays, self._on_published)

    def _on_published(self, reply: Message) -> None:
        self._context.weights_version = reply.body(WeightsInfo).version

    def _save(self) -> None:
        context = self._context
        context.check_finite(self._networks.state_dict())
        self._saved = Counters(
            weights=context.info,
            updates=context.updates,
            env_steps=context.env_steps,
            saves=self._saved.saves + 1,
            best_return=self.log.best_return,
        )
        self._checkpoints.save(self._saved)
        self._saved_at = time.monotonic()

    def close(self, server: ServerStatus | None) -> None:
        """Save any unsaved updates and log a last line. `server` is the status to log if no newer one arrives."""
        if self._context.updates > self._saved.updates:
            self._save()
        # The last heartbeat's counts may be half a second old, which can be the whole of a short run.
        request = self._channel.send(Status())
        with suppress(TimeoutError):
            self._channel.wait(request.answered, patience=1.0)
        if request.reply:
            server = request.reply.body(ServerStatus)
        self.log.write_if_due(server, last=True)
