"""What a searching agent exports to ONNX: its network's policy and value, without the search."""

from collections.abc import Callable, Sequence

from torch import Tensor

from protocol.interfaces.graphs import Graph, seen_ports
from protocol.interfaces.task import Task
from repertory.estimators.targets import best_legal

# The descriptions of a policy-value network's outputs.
JUDGEMENT = {
    "logits": "The policy's logits for all actions, legal or not.",
    "value": "The expected return of the player to move.",
}


def bare_policy(task: Task, evaluate: Callable[..., Sequence[Tensor]]) -> Graph:
    """The graph that plays the legal action with the largest logit.

    evaluate: maps a tensor for each of `Task.frames`, [batch, history, *frame], to logits, [batch, actions], and
    values, [batch], in units of `task.value_unit`.
    """

    def act(legal: Tensor | None = None, **frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, value = evaluate(*(frames[name] for name in task.frames))
        return best_legal(logits, legal), logits, value * task.value_unit

    return Graph(act, seen_ports(task), {"action": "", **JUDGEMENT})
