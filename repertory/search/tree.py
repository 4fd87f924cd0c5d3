"""The trees of a batch of games, as two flat arrays, and how values and proofs move up them.

Nodes are numbered in the order in which they are added, so node g is the root of game g. A node's edges lie side by
side, and only legal moves have one. Every value is from the side of the player to move at that node.
"""

from typing import NamedTuple

import numba
import numpy as np

from protocol.transport.packing import Array

NODE = np.dtype(
    [
        ("game", "i4"),
        ("edge", "i4"),  # that leads here. -1 at a root
        ("first", "i4"),  # its own edges
        ("stop", "i4"),
        ("reward", "f4"),  # of the move that leads here, to the player who made it
        ("discount", "f4"),  # of that move. Negative where the mover changes
        ("estimate", "f4"),  # the network's value
        ("value", "f4"),  # the search's. Exact once it is solved
        ("visits", "i4"),
        ("total", "f4"),
        ("second_visits", "i4"),  # a second network's evaluations in this subtree
        ("second_total", "f4"),
        ("distance", "i4"),  # moves to the end, once it is solved
        ("solved", "?"),
        ("chance", "?"),
        ("reviewed", "?"),  # by a second network
    ],
    align=True,
)
EDGE = np.dtype(
    [
        ("parent", "i4"),
        ("child", "i4"),
        ("move", "i4"),
        ("visits", "i4"),
        ("prior", "f4"),
        ("q", "f4"),
        ("solved", "?"),
    ],
    align=True,
)
GAME = np.dtype(
    [
        ("simulations", "i4"),  # done
        ("start", "i4"),  # of the next descent: the root, or a chance node that the last one stopped at
        ("low", "f4"),  # the range of its values
        ("high", "f4"),
        ("luck", "i8"),  # the state of its random numbers
    ],
    align=True,
)
MIN_PRIOR = 1e-12
ROUNDING = 1e-6


class Nodes(NamedTuple):
    """What a model says of new nodes. One without moves is an end, and its value is exact."""

    reward: Array  # [nodes]
    discount: Array  # [nodes]
    value: Array  # [nodes]. Not read at a chance node
    chance: Array  # [nodes], bool
    counts: Array  # [nodes], how many moves each has
    moves: Array  # [sum of counts]
    logits: Array  # [sum of counts]. At a chance node, log probabilities


class Tree:
    """No value is further from 0 than `bound`, which may be infinite. A move that earns it is a proven win."""

    def __init__(self, roots: Nodes, bound: float, random: np.random.Generator) -> None:
        count = len(roots.value)
        self.bound, self.second_weight = bound, 0.0
        self.nodes, self.edges = np.empty(0, NODE), np.empty(0, EDGE)
        self.node_count = self.edge_count = 0
        self.games = np.zeros(count, GAME)
        self.games["start"], self.games["luck"] = np.arange(count), random.integers(2**63, size=count)
        self.games["low"], self.games["high"] = (-bound, bound) if bound < np.inf else (roots.value, roots.value)
        self.add(np.full(count, -1), roots)
        self.root_edges = self.edge_count

    def add(self, edges: Array, new: Nodes) -> None:
        """Hang a new node on each of these edges."""
        self.nodes = with_room(self.nodes, self.node_count + len(edges))
        self.edges = with_room(self.edges, self.edge_count + len(new.moves))
        _attach(self.nodes, self.edges, self.node_count, self.edge_count, edges, *new)
        self.node_count += len(edges)
        self.edge_count += len(new.moves)

    def back_up(self, edges: Array) -> None:
        """End a simulation at each of these edges' children."""
        _back_up(self.nodes, self.edges, self.games, edges, self.bound, self.second_weight)

    def review(self, nodes: Array, values: Array, logits: Array, prior_weight: float) -> None:
        """Blend in a second network's values, [nodes], and logits, [nodes, actions]."""
        _review(self.nodes, self.edges, nodes, values, logits, prior_weight, self.second_weight)


def with_room(array: Array, size: int) -> Array:
    if size <= len(array):
        return array
    grown = np.empty((4 * size, *array.shape[1:]), array.dtype)
    plain = np.uint8 if array.dtype.names else array.dtype  # numpy copies records field by field
    grown[: len(array)].view(plain)[...] = array.view(plain)
    return grown


@numba.njit(cache=True)
def _attach(
    nodes: Array,
    edges: Array,
    node_count: int,
    edge_count: int,
    leading: Array,
    reward: Array,
    discount: Array,
    value: Array,
    chance: Array,
    counts: Array,
    moves: Array,
    logits: Array,
) -> None:
    given = 0
    for new in range(len(leading)):
        index = node_count + new
        node = nodes[index]
        node.edge = leading[new]
        if leading[new] < 0:
            node.game = index
        else:
            node.game = nodes[edges[leading[new]].parent].game
            edges[leading[new]].child = index
        node.first, node.stop = edge_count + given, edge_count + given + counts[new]
        node.reward, node.discount, node.chance = reward[new], discount[new], chance[new]
        node.estimate = node.value = 0.0 if node.chance else value[new]
        node.visits = 1 if node.edge < 0 else 0  # a root's evaluation is no simulation's
        node.total = node.visits * node.value
        node.second_visits, node.second_total, node.distance = 0, 0.0, 0
        node.solved, node.reviewed = counts[new] == 0, False
        peak, total = -np.inf, 0.0
        for place in range(given, given + counts[new]):
            peak = max(peak, logits[place])
        for place in range(given, given + counts[new]):
            edge = edges[edge_count + place]
            edge.parent, edge.child, edge.move = index, -1, moves[place]
            edge.visits, edge.q, edge.solved = 0, 0.0, False
            edge.prior = max(np.exp(np.float32(logits[place] - peak)), MIN_PRIOR)
            total += edge.prior
        for place in range(node.first, node.stop):
            edges[place].prior /= total
        given += counts[new]


@numba.njit(cache=True)
def _back_up(nodes: Array, edges: Array, games: Array, ends: Array, bound: float, second_weight: float) -> None:
    for end in ends:
        node = nodes[edges[end].child]
        game = games[node.game]
        if node.chance and not node.solved:  # it has no value yet. The next descent goes on from it
            game.start = edges[end].child
            continue
        game.start = node.game
        game.simulations += 1
        value = node.value
        while True:
            node.visits += 1
            node.total += value
            _refresh(node, edges, second_weight)
            if node.edge < 0:
                break
            edge = edges[node.edge]
            edge.visits += 1
            if bound == np.inf:
                game.low, game.high = min(game.low, edge.q), max(game.high, edge.q)
            value = node.reward + node.discount * value
            node = nodes[edge.parent]
            if edge.solved:
                _prove(node, nodes, edges, bound)


@numba.njit(cache=True, inline="always")
def _refresh(node: Array, edges: Array, second_weight: float) -> None:
    """A node's value, and with it that of the edge that leads there."""
    if not node["solved"]:
        node["value"] = node["total"] / node["visits"]
        if node["second_visits"]:
            node["value"] += second_weight * (node["second_total"] / node["second_visits"] - node["value"])
    if node["edge"] >= 0:
        edge = edges[node["edge"]]
        edge.q, edge.solved = node["reward"] + node["discount"] * node["value"], node["solved"]


@numba.njit(cache=True)
def _prove(node: Array, nodes: Array, edges: Array, bound: float) -> None:
    """A node is solved by one winning move, or once all its edges are (Winands et al., 2008)."""
    best, expected, longest = -np.inf, 0.0, 0
    complete = True
    for index in range(node["first"], node["stop"]):
        edge = edges[index]
        if not edge.solved:
            complete = False
        elif edge.q >= bound - ROUNDING and not node["chance"]:
            node["solved"], node["value"], node["distance"] = True, edge.q, nodes[edge.child].distance + 1
            return
        else:
            best, expected = max(best, edge.q), expected + edge.prior * edge.q
            longest = max(longest, nodes[edge.child].distance)
    if complete:
        node["solved"], node["value"], node["distance"] = True, expected if node["chance"] else best, longest + 1


@numba.njit(cache=True)
def _review(
    nodes: Array, edges: Array, which: Array, values: Array, logits: Array, prior_weight: float, value_weight: float
) -> None:
    for row in range(len(which)):
        node, value = nodes[which[row]], np.float64(values[row])
        node.reviewed = True
        node.estimate += value_weight * (value - node.estimate)
        legal = np.array([logits[row, edges[index].move] for index in range(node.first, node.stop)])
        priors = np.maximum(np.exp(legal - legal.max()), MIN_PRIOR)
        priors /= priors.sum()
        for place in range(len(priors)):
            edge = edges[node.first + place]
            edge.prior = (1 - prior_weight) * edge.prior + prior_weight * priors[place]
        while True:
            node.second_visits += 1
            node.second_total += value
            _refresh(node, edges, value_weight)
            if node.edge < 0:
                break
            value = node.reward + node.discount * value
            node = nodes[edges[node.edge].parent]
