"""What a searching agent exports: its policy without the search."""

from collections.abc import Callable, Sequence

from torch import Tensor

from protocol.graphs import Graph, seen_ports
from protocol.task import Task
from repertory.estimators.targets import best_legal

JUDGEMENT = {
    "logits": "Of the prior over all actions, legal or not.",
    "value": "For the player to move. In a board game, as a share of its largest return.",
}


def bare_policy(task: Task, judge: Callable[[Tensor], Sequence[Tensor]]) -> Graph:
    """`judge` takes observations, with their history's axis, to logits and values."""

    def act(observation: Tensor, legal: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        logits, value = judge(observation)
        return best_legal(logits, legal), logits, value

    return Graph(act, seen_ports(task), {"action": "", **JUDGEMENT})
