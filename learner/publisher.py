"""The duties of the learner of rank 0: giving weights to the actors and the evaluator, saving and logging."""

import time
from contextlib import suppress
from functools import partial

import safetensors.torch
from torch import nn

from learner.checkpoints import Checkpoints
from learner.lag import LagBound
from learner.log import LearnerLog
from learner.update import Trainer, TrainingContext
from learner.vitals import Vitals
from protocol.formats.checkpoint import Counters, on_host
from protocol.formats.evaluation_queue import EvaluationQueue
from protocol.messages import ServerStatus, Status, WeightsInfo
from protocol.process.role import RoleContext
from protocol.settings import Settings
from protocol.transport.channel import Channel, Ticket
from protocol.transport.weights import put_weights
from protocol.transport.wire import Message

# A warning is logged once this fraction of the run's budget has passed without new weights for the actors.
LONGEST_UNPUBLISHED = 0.5


class Publisher:
    """Sends weights to the replay server, and saves checkpoints, each when it is due.

    It first publishes on construction, because actors need weights to collect the first `replay.min_size` items.
    With a `lag_bound`, it publishes after every update of that job, whatever `learner.publish_every` says.
    """

    def __init__(
        self,
        run: Settings,
        role_context: RoleContext,
        networks: nn.Module,
        checkpoints: Checkpoints,
        trainer: Trainer,
        vitals: Vitals,
        channel: Channel,
        saved: Counters,
        lag_bound: LagBound | None = None,
    ) -> None:
        self.log = LearnerLog(run, role_context, trainer, vitals, saved.best_return)
        self.sweep_ended = False  # a pass over a sweep table has ended since weights were last published
        self._settings = run.learner
        self._folder = role_context.folder
        self._lag_bound = lag_bound
        self._may_warn = not run.offline  # which has no actors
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
        self._warn_of_old_weights()
        unsaved = self._context.updates > self._saved.updates
        if unsaved and time.monotonic() > self._saved_at + self._settings.checkpoint_seconds:
            self._save()

    def _warn_of_old_weights(self) -> None:
        unpublished = self._context.updates - self._published
        if unpublished <= 2:  # the wait for replay to fill is no fault, and shows in the second update's progress
            self._fresh_progress = self._context.progress
        budget_passed = self._context.progress - self._fresh_progress
        if not self._may_warn or self._lag_bound or budget_passed <= LONGEST_UNPUBLISHED:
            return
        self._may_warn = False
        self._folder.log(
            f"Warning: the actors have had no new weights for {budget_passed:.0%} of the run's budget, in which the "
            f"learner made {unpublished:,} updates. Set learner.publish_every ({self._settings.publish_every}) to "
            "fewer updates than that"
        )

    @property
    def _bounded_steps(self) -> int:
        """The step count of the job whose lag is bounded, or 0 if there is none."""
        return self._context.job_steps[self._lag_bound.job_name] if self._lag_bound else 0

    def _publication_due(self) -> bool:
        if self._bounded_steps > self._published_steps:  # the actors may be waiting for these weights
            return True
        reply = self._put_request.reply
        if reply is None:  # the last weights are still on their way
            return False
        if reply.header.epoch != self._channel.epoch:  # the server has restarted, and so has no weights
            return True
        if self._parts_lost:
            return True
        if self._settings.publish_every:
            return self._context.updates >= self._published + self._settings.publish_every
        return self.sweep_ended

    def _publish(self) -> None:
        if self._context.updates and not self._saved.updates:
            self._save()  # otherwise a restart would take the actors back to untrained weights
        weights = on_host(self._networks.state_dict())
        self._context.check_finite(weights)
        self._published: int = self._context.updates
        self._published_steps: int = self._bounded_steps
        self._fresh_progress = self._context.progress
        self._parts_lost: bool = False
        self.sweep_ended = False
        data = safetensors.torch.save(weights)
        on_published = partial(self._on_published, self._published_steps)
        self._put_request: Ticket = put_weights(self._channel, self._context.info, data, on_published)
        if self._lag_bound:
            self._lag_bound.send()

    def _on_published(self, steps: int, reply: Message) -> None:
        version = reply.body(WeightsInfo).version
        if not version:  # the server restarted between two parts
            self._parts_lost = True
            return
        self._context.weights_version = version
        if self._lag_bound:
            self._lag_bound.published(self._context.weights_version, steps)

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


class EvaluationMarks:
    """Queues weights for `evaluation.every`, as the environment steps pass each multiple, or mark.

    The weights of the mark M are the last that were trained on no more than M environment steps.
    """

    def __init__(self, every: int, role_context: RoleContext, networks: nn.Module, context: TrainingContext) -> None:
        self._every = every
        self._role_context = role_context
        self._networks = networks
        self._context = context
        self._queue = EvaluationQueue(role_context.folder)
        first_open = max(context.env_steps, self._queue.last_mark() + 1)
        self._next = -(-first_open // every) * every

    def advance(self, env_steps: int) -> None:
        """Queue the current weights for every mark below `env_steps`. Call it before training on that many steps."""
        marks = range(self._next, env_steps, self._every)
        if marks:
            weights = self._networks.state_dict()
            self._context.check_finite(weights)
            self._queue.add(marks, self._role_context.seconds, self._context.info, weights)
            self._next = marks[-1] + self._every

    def close(self) -> None:
        """Queue the final weights, if the run ends exactly on a mark."""
        self.advance(self._context.env_steps + 1)
