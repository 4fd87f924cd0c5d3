"""DESPOT (Ye et al., 2017) over macro-actions.

A scenario is a start position and the noise of every later sighting. A node holds the scenarios that have seen the
same things. Its bounds are sums over them, discounted to the root, so a branch's bound is the sum of its children's.
"""

from typing import NamedTuple

import numba
import numpy as np

from actors.environments.builtin.light_dark.curves import MOVES
from actors.environments.builtin.light_dark.rules import (
    GAMMA,
    GOAL_REACH,
    MAX_MOVES,
    MOVE,
    MOVE_COST,
    PRIZE,
    Scene,
    goal_distance,
    is_lit,
    stop_reward,
)
from protocol.transport.packing import Array

SCENARIOS = 20
GRID = 0.5  # sightings in the same cell of a grid of this size count as the same observation
XI = 0.95  # a trial stops at a node whose gap between bounds, per scenario, is below this share of the root's
STOP = -1
TOLERANCE = 1e-6

_DISCOUNT = GAMMA ** np.arange(2 * MAX_MOVES)
_COST = MOVE_COST * (1 - _DISCOUNT) / (1 - GAMMA)  # the discounted cost of the first n moves
_NODE = np.dtype(
    [
        ("scenarios", "i8"),  # a bit mask of the scenarios that reach this node
        ("weight", "i8"),  # the number of those scenarios
        ("moves", "i8"),  # moves made since the root
        ("x", "f8"),  # the offset from the root, which all scenarios share
        ("y", "f8"),
        ("stop", "f8"),  # the value of stopping here
        ("lower", "f8"),
        ("upper", "f8"),
        ("branches", "i8"),  # its row of `children`, or -1 for a leaf
        ("parent", "i8"),
    ]
)


class Problem(NamedTuple):
    """One planning call's input: the scene, the macro-actions on offer, and the sampled scenarios."""

    scene: Scene
    moves_left: int
    paths: Array  # [macros, MOVES, 2]
    starts: Array  # [scenarios, 2]
    noise: Array  # [scenarios, MAX_MOVES, 2]


@numba.njit(cache=True)
def plan(problem: Problem, expansions: int) -> tuple[int, float, int, int]:
    """Search from the belief. Returns the choice, its lower bound, and the tree's size and depth.

    The choice is the index of the macro-action with the best lower bound, or STOP. The search makes fewer than
    `expansions` expansions only if the root's bounds meet.
    """
    macros, count = len(problem.paths), len(problem.starts)
    nodes = np.empty(1 + expansions * macros * count, _NODE)
    children = np.empty((expansions, macros + 1), np.int64)  # the children of branch m are nodes [m] to [m + 1] - 1
    _init_node(problem, nodes[0], 2**count - 1, 0, 0.0, 0.0, -1)
    size = 1
    expanded = depth = 0
    while expanded < expansions and nodes[0].upper - nodes[0].lower > TOLERANCE and problem.moves_left > MOVES:
        at = 0
        before = expanded
        while expanded < expansions:
            if nodes[at].branches < 0:
                size = _expand(problem, nodes, children[expanded], at, size)
                nodes[at].branches = expanded
                expanded += 1
                depth = max(depth, 1 + nodes[at].moves // MOVES)
            child, excess = _most_uncertain(nodes, children, at)
            # A trial that has expanded nothing goes on regardless, or the next would repeat it.
            if child < 0 or (excess <= 0 and expanded > before):
                break
            at = child
        while at >= 0:
            _back_up(nodes, children, at)
            at = nodes[at].parent
    value = nodes[0].lower / count  # before the last use of `nodes`, as a record does not keep its array alive
    return _decide(nodes, children), value, size, depth


@numba.njit(cache=True)
def _init_node(problem: Problem, node: Array, scenarios: int, moves: int, x: float, y: float, parent: int) -> None:
    """Fill in a new leaf and its initial bounds.

    The lower bound is the better of stopping now and wandering until the moves run out. The upper bound assumes that
    each scenario's true position is known.
    """
    left = problem.moves_left
    wander = -_COST[left - 1] - PRIZE * _DISCOUNT[left - 1]
    weight, stop, upper = 0, 0.0, 0.0
    for scenario in range(len(problem.starts)):
        if scenarios >> scenario & 1:
            at_x, at_y = problem.starts[scenario, 0] + x, problem.starts[scenario, 1] + y
            macros = int(np.ceil((goal_distance(problem.scene, at_x, at_y) - GOAL_REACH) / (MOVE * MOVES)))
            arrival = moves + MOVES * macros
            weight += 1
            stop += stop_reward(problem.scene, at_x, at_y) * _DISCOUNT[moves] - _COST[moves]
            upper += PRIZE * _DISCOUNT[arrival] - _COST[arrival] if arrival < left else wander
    lower = max(stop, wander * weight)
    node["scenarios"] = scenarios
    node["weight"] = weight
    node["moves"] = moves
    node["x"] = x
    node["y"] = y
    node["stop"] = stop
    node["lower"] = lower
    node["branches"] = -1
    node["parent"] = parent
    node["upper"] = max(upper, lower) if moves + MOVES < left else lower


@numba.njit(cache=True)
def _expand(problem: Problem, nodes: Array, children: Array, at: int, size: int) -> int:
    """Give node `at` a child for each macro-action and distinct sequence of sightings. Returns the tree's new size."""
    node = nodes[at]
    keys, groups = np.empty(node.weight, np.int64), np.empty(node.weight, np.int64)
    for macro, path in enumerate(problem.paths):
        found = 0
        for scenario in range(len(problem.starts)):
            if node.scenarios >> scenario & 1:
                key = _sightings(problem, node, path, scenario) if node.weight > 1 else 0
                group = 0
                while group < found and keys[group] != key:
                    group += 1
                if group == found:
                    keys[group] = key
                    groups[group] = 0
                    found += 1
                groups[group] |= 1 << scenario
        children[macro] = size
        for group in range(found):
            x, y = node.x + path[-1, 0], node.y + path[-1, 1]
            _init_node(problem, nodes[size + group], groups[group], node.moves + MOVES, x, y, at)
        size += found
    children[-1] = size
    return size


@numba.njit(cache=True)
def _sightings(problem: Problem, node: Array, path: Array, scenario: int) -> int:
    """A hash of the grid cells that the scenario sees along the path."""
    x, y, key = problem.starts[scenario, 0] + node["x"], problem.starts[scenario, 1] + node["y"], 0
    for move in range(MOVES):
        if is_lit(problem.scene, x + path[move, 0]):
            column = np.floor((x + path[move, 0] + problem.noise[scenario, node["moves"] + move, 0]) / GRID)
            row = np.floor((y + path[move, 1] + problem.noise[scenario, node["moves"] + move, 1]) / GRID)
            key = key * 1_000_003 + (int(column + 128) * 256 + int(row + 128)) * MOVES + move
    return key


@numba.njit(cache=True)
def _branch_bounds(nodes: Array, children: Array, at: int, macro: int) -> tuple[float, float]:
    """The lower and upper bound of taking `macro` at node `at`: the sums of its children's."""
    lower = upper = 0.0
    for child in range(children[nodes[at].branches, macro], children[nodes[at].branches, macro + 1]):
        lower, upper = lower + nodes[child].lower, upper + nodes[child].upper
    return lower, upper


@numba.njit(cache=True)
def _most_uncertain(nodes: Array, children: Array, at: int) -> tuple[int, float]:
    """The child to explore next, or -1, and its excess uncertainty.

    Under the branch with the best upper bound, it is the child whose bounds have not met and whose excess is largest.
    """
    best, highest = 0, -np.inf
    for macro in range(children.shape[1] - 1):
        _, upper = _branch_bounds(nodes, children, at, macro)
        if upper > highest:
            best, highest = macro, upper
    allowed = XI * (nodes[0].upper - nodes[0].lower) / nodes[0].weight
    chosen, most = -1, -np.inf
    for child in range(children[nodes[at].branches, best], children[nodes[at].branches, best + 1]):
        gap = nodes[child].upper - nodes[child].lower
        if gap > 0 and gap - allowed * nodes[child].weight > most:
            chosen, most = child, gap - allowed * nodes[child].weight
    return chosen, most


@numba.njit(cache=True)
def _back_up(nodes: Array, children: Array, at: int) -> None:
    """Recompute a node's bounds from those of its branches."""
    node = nodes[at]
    if node.branches >= 0:
        node.upper = node.lower
        for macro in range(children.shape[1] - 1):
            lower, upper = _branch_bounds(nodes, children, at, macro)
            node.lower, node.upper = max(node.lower, lower), max(node.upper, upper)


@numba.njit(cache=True)
def _decide(nodes: Array, children: Array) -> int:
    """STOP, or the root's branch with the best lower bound. The upper bound breaks ties."""
    if nodes[0].stop >= nodes[0].lower:
        return STOP
    best, highest = 0, -np.inf
    if nodes[0].branches < 0:
        return best
    for macro in range(children.shape[1] - 1):
        lower, upper = _branch_bounds(nodes, children, 0, macro)
        if lower + TOLERANCE * upper > highest:
            best, highest = macro, lower + TOLERANCE * upper
    return best
