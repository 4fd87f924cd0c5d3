"""Multiple Policy Value MCTS (Lan et al., 2019): a large network reviews the nodes that a small one visits most.

The paper keeps a tree for each network. The large one's is a subtree of the small one's, so here it is a second mean
in each node.
"""

from dataclasses import dataclass

import numba
import numpy as np

from protocol.transport.packing import Array
from repertory.search.game_model import Evaluate, GameModel
from repertory.search.tree import Tree


@dataclass(frozen=True)
class SecondOpinion:
    model: GameModel
    evaluate: Evaluate
    share: float  # its evaluations for each simulation. The root always has one
    value_weight: float
    prior_weight: float

    def __call__(self, tree: Tree, rounds: int) -> None:
        if rounds and int(rounds * self.share) == int((rounds - 1) * self.share):
            return
        nodes = _most_visited(tree.nodes[: tree.node_count], len(tree.games))
        if len(nodes):
            logits, values = self.evaluate(self.model.observations(nodes))
            tree.second_weight = self.value_weight
            tree.review(nodes, values, logits, self.prior_weight)


@numba.njit(cache=True)
def _most_visited(nodes: Array, games: int) -> Array:
    """Of each game's nodes that await a review. Ties go to the oldest, so a parent comes before its child."""
    chosen, most = np.full(games, -1), np.zeros(games, np.int64)
    for index in range(len(nodes)):
        node = nodes[index]
        if (
            not (node.reviewed or node.solved or node.chance or nodes[node.game].solved)
            and node.visits > most[node.game]
        ):
            chosen[node.game], most[node.game] = index, node.visits
    return chosen[chosen >= 0]
