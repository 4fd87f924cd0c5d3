"""What a searching agent exports to ONNX: its network's policy and value, without the search."""

from collections.abc import Callable, Sequence

from torch import Tensor

from protocol.graphs import Graph, seen_ports
from protocol.task import Task
from repertory.estimators.targets import best_legal

# The descriptions of a policy-value network's outputs.
JUDGEMENT = {
    "logits": "The policy's logits for all actions, legal or not.",
    "value": "The value for the player to move. In a board game, as a fraction of the largest possible return.",
}


def bare_policy(task: Task, evaluate: Callable[[Tensor], Sequence[Tensor]]) -> Graph:
    """The graph that plays the legal action with the largest logit.

    evaluate: maps observations, [batch, history, *frame], to logits, [batch, actions], and values, [batch].
    """

    def act(observation: Tensor, legal: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        logits, value = evaluate(observation)
        return best_legal(logits, legal), logits, value

    return Graph(act, seen_ports(task), {"action": "", **JUDGEMENT})
