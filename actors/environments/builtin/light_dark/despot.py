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
GRID = 0.5
XI = 0.95  # a trial stops at a node whose gap is below this share of the root's, for its weight
STOP = -1
TOLERANCE = 1e-6

_DISCOUNT = GAMMA ** np.arange(2 * MAX_MOVES)
_COST = MOVE_COST * (1 - _DISCOUNT) / (1 - GAMMA)  # of the first n moves
_NODE = np.dtype(
    [
        ("scenarios", "i8"),  # a bit for each
        ("weight", "i8"),  # their number
        ("moves", "i8"),  # from the root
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
    scene: Scene
    moves_left: int
    paths: Array  # [macros, MOVES, 2]
    starts: Array  # [scenarios, 2]
    noise: Array  # [scenarios, MAX_MOVES, 2]


@numba.njit(cache=True)
def plan(problem: Problem, expansions: int) -> tuple[int, float, int, int]:
    """The macro-action with the best lower bound or STOP, that bound, and the tree's size and depth.

    It takes fewer expansions only if the root's bounds meet.
    """
    macros, count = len(problem.paths), len(problem.starts)
    nodes = np.empty(1 + expansions * macros * count, _NODE)
    children = np.empty((expansions, macros + 1), np.int64)  # each branch's first child, and the last's end
    _open(problem, nodes[0], 2**count - 1, 0, 0.0, 0.0, -1)
    size, expanded, depth = 1, 0, 0
    while expanded < expansions and nodes[0].upper - nodes[0].lower > TOLERANCE and problem.moves_left > MOVES:
        at, before = 0, expanded
        while expanded < expansions:
            if nodes[at].branches < 0:
                size = _expand(problem, nodes, children[expanded], at, size)
                nodes[at].branches, expanded = expanded, expanded + 1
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
def _open(problem: Problem, node: Array, scenarios: int, moves: int, x: float, y: float, parent: int) -> None:
    """The lower bound is that of stopping now or wandering until time is up. The upper knows each true position."""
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
    node["scenarios"], node["weight"], node["moves"], node["x"], node["y"] = scenarios, weight, moves, x, y
    node["stop"], node["lower"], node["branches"], node["parent"] = stop, lower, -1, parent
    node["upper"] = max(upper, lower) if moves + MOVES < left else lower


@numba.njit(cache=True)
def _expand(problem: Problem, nodes: Array, children: Array, at: int, size: int) -> int:
    node = nodes[at]
    keys, groups = np.empty(node.weight, np.int64), np.empty(node.weight, np.int64)
    for macro, path in enumerate(problem.paths):
        found = 0
        for scenario in range(len(problem.starts)):
            if node.scenarios >> scenario & 1:
                key, group = _sightings(problem, node, path, scenario) if node.weight > 1 else 0, 0
                while group < found and keys[group] != key:
                    group += 1
                if group == found:
                    keys[group], groups[group], found = key, 0, found + 1
                groups[group] |= 1 << scenario
        children[macro] = size
        for group in range(found):
            x, y = node.x + path[-1, 0], node.y + path[-1, 1]
            _open(problem, nodes[size + group], groups[group], node.moves + MOVES, x, y, at)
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
def _branch(nodes: Array, children: Array, at: int, macro: int) -> tuple[float, float]:
    lower = upper = 0.0
    for child in range(children[nodes[at].branches, macro], children[nodes[at].branches, macro + 1]):
        lower, upper = lower + nodes[child].lower, upper + nodes[child].upper
    return lower, upper


@numba.njit(cache=True)
def _most_uncertain(nodes: Array, children: Array, at: int) -> tuple[int, float]:
    """Under the branch with the best upper bound, the open child with the most excess uncertainty, or -1."""
    best, highest = 0, -np.inf
    for macro in range(children.shape[1] - 1):
        _, upper = _branch(nodes, children, at, macro)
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
    node = nodes[at]
    if node.branches >= 0:
        node.upper = node.lower
        for macro in range(children.shape[1] - 1):
            lower, upper = _branch(nodes, children, at, macro)
            node.lower, node.upper = max(node.lower, lower), max(node.upper, upper)


@numba.njit(cache=True)
def _decide(nodes: Array, children: Array) -> int:
    """Of branches with equal lower bounds, the one with the most hope."""
    if nodes[0].stop >= nodes[0].lower:
        return STOP
    best, highest = 0, -np.inf
    for macro in range(children.shape[1] - 1 if nodes[0].branches >= 0 else 0):
        lower, upper = _branch(nodes, children, 0, macro)
        if lower + TOLERANCE * upper > highest:
            best, highest = macro, lower + TOLERANCE * upper
    return best
