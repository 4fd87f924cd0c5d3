"""The learner's part in `evaluation.every`: it queues its weights as the environment steps pass each multiple."""

from torch import nn

from learner.context import TrainingContext
from protocol.formats.evaluation_queue import EvaluationQueue
from protocol.role import RoleContext


class EvaluationMarks:
    """The weights of the mark M are the last that were trained on no more than M environment steps."""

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
