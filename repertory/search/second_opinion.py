"""Multiple Policy Value MCTS (Lan et al., 2019): a large network re-evaluates the nodes that a small one visits most.

The paper keeps a tree for each network. The large network's is a subtree of the small one's, so here it is an array of
statistics beside the tree, with a row for each node. The blended values and priors are written into the tree, where the
selection rules read them as usual.
"""

import numba
import numpy as np

from protocol.transport.packing import Array
from repertory.search.game_model import Evaluate, GameModel
from repertory.search.tree import MIN_PRIOR, Tree, with_room

LARGE_STATISTICS = np.dtype(
    [
        ("visits", "i4"),  # the large network's evaluations in this node's subtree
        ("total", "f4"),  # sum of their values, backed up to this node
        ("evaluated", "?"),  # whether it has evaluated this node itself
    ],
    align=True,
)


class SecondOpinion:
    """The `SearchExtension` that adds the large network, `evaluate`, to a search in `model`.

    share: the large network's evaluations per simulation. It always evaluates the root as well.
    value_weight, prior_weight: its weight in the blend, from 0 to 1.
    """

    def __init__(
        self, model: GameModel, evaluate: Evaluate, share: float, value_weight: float, prior_weight: float
    ) -> None:
        self._model = model
        self._evaluate = evaluate
        self._share = share
        self._value_weight = value_weight
        self._prior_weight = prior_weight

    def start(self, tree: Tree) -> None:
        self._statistics = np.zeros(tree.node_count, LARGE_STATISTICS)
        self._rounds = 0
        self._evaluate_most_visited(tree)

    def back_up(self, tree: Tree, leaf_edges: Array) -> None:
        """Back up as usual, blend the values on the simulations' paths, and run the large network if it is due."""
        known = len(self._statistics)
        if tree.node_count > known:
            self._statistics = with_room(self._statistics, tree.node_count)
            self._statistics[known:] = 0

        # The range of Q-values must cover the blended values, and not those of the small network alone.
        low, high = tree.games["low"].copy(), tree.games["high"].copy()
        tree.back_up(leaf_edges)
        tree.games["low"], tree.games["high"] = low, high
        _blend_paths(tree.nodes, tree.edges, tree.games, self._statistics, leaf_edges, tree.bound, self._value_weight)

        self._rounds += 1
        if int(self._rounds * self._share) > int((self._rounds - 1) * self._share):
            self._evaluate_most_visited(tree)

    def _evaluate_most_visited(self, tree: Tree) -> None:
        chosen = _most_visited(tree.nodes[: tree.node_count], self._statistics, len(tree.games))
        if not len(chosen):
            return
        logits, values = self._evaluate(self._model.observations(chosen))
        _blend_priors(tree.nodes, tree.edges, chosen, logits, self._prior_weight)
        _back_up_large(tree.nodes, tree.edges, self._statistics, chosen, values, self._value_weight)


@numba.njit(cache=True)
def _most_visited(nodes: Array, statistics: Array, games: int) -> Array:
    """For each unsolved game, the most visited open decision node that the large network has not evaluated, if any.

    Ties go to the oldest node, so a parent comes before its child.
    """
    chosen = np.full(games, -1)
    most_visits = np.zeros(games, np.int64)
    for index in range(len(nodes)):
        node = nodes[index]
        if statistics[index].evaluated or node.solved or node.chance or nodes[node.game].solved:
            continue
        if node.visits > most_visits[node.game]:
            chosen[node.game] = index
            most_visits[node.game] = node.visits
    return chosen[chosen >= 0]


@numba.njit(cache=True)
def _blend_priors(nodes: Array, edges: Array, chosen: Array, logits: Array, weight: float) -> None:
    """Mix the large network's policy into the priors of some nodes. chosen: [n]. logits: [n, actions]."""
    for row in range(len(chosen)):
        node = nodes[chosen[row]]
        legal_logits = np.array([logits[row, edges[index].move] for index in range(node.first, node.stop)])
        priors = np.maximum(np.exp(legal_logits - legal_logits.max()), MIN_PRIOR)
        priors /= priors.sum()
        for place in range(len(priors)):
            edge = edges[node.first + place]
            edge.prior = (1 - weight) * edge.prior + weight * priors[place]


@numba.njit(cache=True)
def _back_up_large(nodes: Array, edges: Array, statistics: Array, chosen: Array, values: Array, weight: float) -> None:
    """Back the large network's values up from some nodes to their roots. chosen, values: [n]."""
    for row in range(len(chosen)):
        index = chosen[row]
        value = np.float64(values[row])
        statistics[index].evaluated = True
        nodes[index].estimate += weight * (value - nodes[index].estimate)
        while True:
            node, large = nodes[index], statistics[index]
            large.visits += 1
            large.total += value
            _blend_value(node, large, edges, weight)
            if node.edge < 0:
                break
            value = node.reward + node.discount * value
            index = edges[node.edge].parent


@numba.njit(cache=True)
def _blend_paths(
    nodes: Array, edges: Array, games: Array, statistics: Array, leaf_edges: Array, bound: float, weight: float
) -> None:
    """Blend the values from each leaf to its root, which the plain backup has just set to the small network's mean."""
    for leaf_edge in leaf_edges:
        index = edges[leaf_edge].child
        if nodes[index].chance and not nodes[index].solved:  # nothing was backed up from it
            continue
        game = games[nodes[index].game]
        while True:
            node = nodes[index]
            _blend_value(node, statistics[index], edges, weight)
            if node.edge < 0:
                break
            edge = edges[node.edge]
            if bound == np.inf:
                game.low = min(game.low, edge.q)
                game.high = max(game.high, edge.q)
            index = edge.parent


@numba.njit(cache=True, inline="always")
def _blend_value(node: Array, large: Array, edges: Array, weight: float) -> None:
    """Set an unsolved node's value, and the Q-value of the edge to it, to the blend of both networks' means."""
    if node["solved"] or not large["visits"]:
        return
    node["value"] = node["total"] / node["visits"]
    node["value"] += weight * (large["total"] / large["visits"] - node["value"])
    if node["edge"] >= 0:
        edges[node["edge"]].q = node["reward"] + node["discount"] * node["value"]
