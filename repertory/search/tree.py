"""The search trees of a batch of games, as two flat arrays, and how values and proofs are backed up through them.

Nodes are numbered in the order in which they are added, so node g is the root of game g. A node's edges are
contiguous, and only legal moves have one. Every value is from the view of the player to move at that node.
"""

from typing import NamedTuple

import numba
import numpy as np

from protocol.transport.packing import Array

NODE = np.dtype(
    [
        ("game", "i4"),
        ("edge", "i4"),  # the edge that leads here, or -1 at a root
        ("first", "i4"),  # the node's own edges are edges[first:stop]
        ("stop", "i4"),
        ("reward", "f4"),  # reward of the move that leads here, for the player who made it
        ("discount", "f4"),  # discount of that move, negative if the player to move changes
        ("estimate", "f4"),  # the network's value
        ("value", "f4"),  # the search's value: total / visits, or the exact value once the node is solved
        ("visits", "i4"),
        ("total", "f4"),  # sum of the values backed up through this node
        ("distance", "i4"),  # moves to the end of the game, once the node is solved
        ("solved", "?"),  # whether its value is proven
        ("chance", "?"),  # whether its edges are chance outcomes instead of moves
    ],
    align=True,
)
EDGE = np.dtype(
    [
        ("parent", "i4"),
        ("child", "i4"),  # -1 until the edge is expanded
        ("move", "i4"),
        ("visits", "i4"),
        ("prior", "f4"),
        ("q", "f4"),  # the child's reward + discount * value
        ("solved", "?"),  # whether the child is solved
    ],
    align=True,
)
GAME = np.dtype(
    [
        ("simulations", "i4"),  # completed so far
        ("start", "i4"),  # where the next descent starts: the root, or the chance node at which the last one stopped
        ("low", "f4"),  # the range of Q-values, which the selection rules scale to [0, 1]
        ("high", "f4"),
        ("random_state", "i8"),  # of the generator that samples chance outcomes
    ],
    align=True,
)
MIN_PRIOR = 1e-12  # keeps log(prior) finite
TOLERANCE = 1e-6  # for float32 rounding, when proven values are compared


class Nodes(NamedTuple):
    """A batch of new nodes, as a model describes them. A node without moves is terminal, and its value is exact."""

    reward: Array  # [nodes]
    discount: Array  # [nodes]
    value: Array  # [nodes], ignored at a chance node
    chance: Array  # [nodes], bool
    counts: Array  # [nodes], the number of legal moves of each
    moves: Array  # [sum of counts], concatenated
    logits: Array  # [sum of counts]. At a chance node, log probabilities


class Tree:
    """One search tree for each game of a batch.

    Values lie in [-bound, bound], and a move that is proven to earn `bound` is a win. If `bound` is infinite, each
    game tracks the range of the Q-values that it has seen instead, as MuZero does.
    """

    def __init__(self, roots: Nodes, bound: float, random: np.random.Generator) -> None:
        count = len(roots.value)
        self.bound = bound
        self.nodes = np.empty(0, NODE)
        self.edges = np.empty(0, EDGE)
        self.node_count = 0
        self.edge_count = 0
        self.games = np.zeros(count, GAME)
        self.games["start"] = np.arange(count)
        self.games["random_state"] = random.integers(2**63, size=count)
        if bound < np.inf:
            self.games["low"], self.games["high"] = -bound, bound
        else:
            self.games["low"] = self.games["high"] = roots.value
        self.add(np.full(count, -1), roots)
        self.root_edges = self.edge_count  # the roots' edges are edges[:root_edges]

    def add(self, edges: Array, new: Nodes) -> None:
        """Attach the new nodes as the children of `edges`, [nodes]. An edge of -1 makes a root."""
        self.nodes = with_room(self.nodes, self.node_count + len(edges))
        self.edges = with_room(self.edges, self.edge_count + len(new.moves))
        _attach(self.nodes, self.edges, self.node_count, self.edge_count, edges, *new)
        self.node_count += len(edges)
        self.edge_count += len(new.moves)

    def back_up(self, leaf_edges: Array) -> None:
        """Finish a simulation at the child of each edge, by backing its value up to the root. One edge per game."""
        _back_up(self.nodes, self.edges, self.games, leaf_edges, self.bound)


def with_room(array: Array, size: int) -> Array:
    """Return `array` if it has `size` rows, or else a larger copy whose new rows are uninitialised."""
    if size <= len(array):
        return array
    grown = np.empty((4 * size, *array.shape[1:]), array.dtype)
    copied_as = np.uint8 if array.dtype.names else array.dtype  # numpy copies records slowly, field by field
    grown[: len(array)].view(copied_as)[...] = array.view(copied_as)
    return grown


@numba.njit(cache=True)
def _attach(
    nodes: Array,
    edges: Array,
    node_count: int,
    edge_count: int,
    parent_edges: Array,
    reward: Array,
    discount: Array,
    value: Array,
    chance: Array,
    counts: Array,
    moves: Array,
    logits: Array,
) -> None:
    """Write the new nodes and their edges after those in use. The last seven arguments are the fields of `Nodes`."""
    offset = 0  # of this node's part of `moves` and `logits`
    for new in range(len(parent_edges)):
        index = node_count + new
        node = nodes[index]
        node.edge = parent_edges[new]
        if node.edge < 0:
            node.game = index
            node.visits = 1  # no simulation backs up a root's own evaluation, so it is counted here
        else:
            node.game = nodes[edges[node.edge].parent].game
            node.visits = 0
            edges[node.edge].child = index
        node.first = edge_count + offset
        node.stop = node.first + counts[new]
        node.reward = reward[new]
        node.discount = discount[new]
        node.chance = chance[new]
        node.estimate = node.value = 0.0 if node.chance else value[new]
        node.total = node.visits * node.value
        node.distance = 0
        node.solved = counts[new] == 0

        # The priors are a softmax over the legal moves.
        max_logit = -np.inf
        for place in range(offset, offset + counts[new]):
            max_logit = max(max_logit, logits[place])
        total = 0.0
        for place in range(offset, offset + counts[new]):
            edge = edges[edge_count + place]
            edge.parent = index
            edge.child = -1
            edge.move = moves[place]
            edge.visits = 0
            edge.q = 0.0
            edge.solved = False
            edge.prior = max(np.exp(np.float32(logits[place] - max_logit)), MIN_PRIOR)
            total += edge.prior
        for place in range(node.first, node.stop):
            edges[place].prior /= total
        offset += counts[new]


@numba.njit(cache=True)
def _back_up(nodes: Array, edges: Array, games: Array, leaf_edges: Array, bound: float) -> None:
    for leaf_edge in leaf_edges:
        node = nodes[edges[leaf_edge].child]
        game = games[node.game]
        if node.chance and not node.solved:  # it has no value yet, so the next descent continues from it
            game.start = edges[leaf_edge].child
            continue
        game.start = node.game
        game.simulations += 1
        value = node.value
        while True:
            node.visits += 1
            node.total += value
            if not node.solved:
                node.value = node.total / node.visits
            if node.edge < 0:
                break
            edge = edges[node.edge]
            edge.visits += 1
            edge.q = node.reward + node.discount * node.value
            edge.solved = node.solved
            if bound == np.inf:
                game.low = min(game.low, edge.q)
                game.high = max(game.high, edge.q)
            value = node.reward + node.discount * value
            node = nodes[edge.parent]
            if edge.solved:
                _prove(node, nodes, edges, bound)


@numba.njit(cache=True)
def _prove(node: Array, nodes: Array, edges: Array, bound: float) -> None:
    """Mark `node` solved if one of its moves wins, or if all its edges are solved (Winands et al., 2008)."""
    best = -np.inf
    expected = 0.0
    longest = 0
    all_solved = True
    for index in range(node["first"], node["stop"]):
        edge = edges[index]
        if not edge.solved:
            all_solved = False
        elif edge.q >= bound - TOLERANCE and not node["chance"]:
            node["solved"] = True
            node["value"] = edge.q
            node["distance"] = nodes[edge.child].distance + 1
            return
        else:
            best = max(best, edge.q)
            expected += edge.prior * edge.q
            longest = max(longest, nodes[edge.child].distance)
    if all_solved:
        node["solved"] = True
        node["value"] = expected if node["chance"] else best
        node["distance"] = longest + 1
