"""The selection rules, which choose the edge that a simulation follows, and the policy that a search returns.

PUCT is AlphaZero's rule (Silver et al., 2018). Gumbel is from Danihelka et al., 2022, whose symbols are used here.
Both see values scaled to [0, 1], and neither follows a move that is proven to lose.

Throughout, `options` is the edges of one node, and a `place` is an index into them.
"""

import math
from functools import cache
from typing import NamedTuple

import numba
import numpy as np

from protocol.transport.packing import Array
from repertory.search.tree import TOLERANCE

VISIT_OFFSET = 50.0  # Gumbel's c_visit
DISTANCE_WEIGHT = 1e6  # so large that one move nearer to a proven win outweighs any prior or noise


class Rule(NamedTuple):
    """A search's settings, in a form that compiled functions can take."""

    gumbel: bool  # otherwise PUCT
    exploration: float  # PUCT's c
    value_scale: float  # Gumbel's c_scale
    bound: float  # `Tree.bound`
    simulations: int


@cache
def halving_schedule(candidates: int, simulations: int) -> Array:
    """Sequential halving as a table, [candidates + 1, simulations].

    With m candidate moves, simulation t goes to the best move that has `schedule[m, t]` visits. Each phase has an equal
    budget, and the better half of the moves goes on to the next.
    """
    schedule = np.zeros((candidates + 1, simulations), np.int64)
    for count in range(1, candidates + 1):
        phases = max(1, math.ceil(math.log2(count)))
        remaining = count
        visits = 0
        row: list[int] = []
        while len(row) < simulations:
            for _ in range(max(1, simulations // (phases * remaining))):
                row += [visits] * remaining
                visits += 1
            remaining = max(min(2, count), remaining // 2)
        schedule[count] = row[:simulations]
    return schedule


@numba.njit(cache=True, error_model="numpy")
def select(nodes: Array, edges: Array, games: Array, rule: Rule, schedule: Array, noise: Array) -> Array:
    """Descend once in each game that has simulations left, to an edge that is unexpanded or solved.

    noise: [root edges], Gumbel variables. Returns those edges, [games still searching].
    """
    leaf_edges = np.empty(len(games), np.int64)
    count = 0
    scratch = np.empty(64)  # a number for each option, allocated once for speed
    for root in range(len(games)):
        game = games[root]
        if game.simulations >= rule.simulations or nodes[root].solved:
            continue
        index = game.start
        while True:
            node = nodes[index]
            options = edges[node.first : node.stop]
            if len(options) > len(scratch):
                scratch = np.empty(2 * len(options))
            if node.chance:
                place = _sample_chance(options, game)
            elif not rule.gumbel:
                place = _puct(node, options, game, rule)
            elif index == root:
                due_visits = schedule[min(len(options), len(schedule) - 1), game.simulations]
                place = _gumbel_root(node, options, game, rule, due_visits, noise[node.first :], scratch)
            elif node.visits == 1:  # no move has a Q-value yet, so the improved policy is the prior
                place = _likeliest(options)
            else:
                place = _gumbel_interior(node, options, game, rule, scratch)
            index = options[place].child
            if index < 0 or options[place].solved:
                break
        leaf_edges[count] = node.first + place
        count += 1
    return leaf_edges[:count]


@numba.njit(cache=True)
def policy_output(nodes: Array, edges: Array, games: Array, rule: Rule, noise: Array) -> tuple[Array, Array, Array]:
    """The result of a finished search: moves, [games], values, [games], and the policy target, [root edges].

    PUCT samples its move from the visit counts. By the Gumbel-max trick, with the temperature as the scale of `noise`,
    that is an argmax too.
    """
    moves = np.zeros(len(games), np.int64)
    values = np.zeros(len(games))
    policy = np.zeros(len(noise))
    for root in range(len(games)):
        node, game = nodes[root], games[root]
        options = edges[node.first : node.stop]
        values[root] = node.value
        if not len(options):
            continue
        viable = np.array([_may_be_best(node, edge, rule) for edge in options])
        visits = np.array([edge.visits for edge in options])
        visits *= viable

        # The target is built in place: first sigma(q), then logits, then probabilities.
        target = policy[node.first : node.stop]
        mixed_value = _completed_sigma(node, options, game, rule, target)
        for place, edge in enumerate(options):
            if rule.gumbel:
                target[place] += math.log(edge.prior)
            elif not visits.any():
                target[place] = math.log(edge.prior)
            else:
                target[place] = math.log(edge.visits) if edge.visits else -np.inf
        target[~viable] = -np.inf

        preference = target + noise[node.first : node.stop]
        if node.solved and abs(node.value) >= rule.bound - TOLERANCE:  # win soon, or lose late
            for proven in np.flatnonzero(viable):
                preference[proven] -= DISTANCE_WEIGHT * node.value * nodes[options[proven].child].distance
        elif rule.gumbel and not node.solved:  # only the moves that survived sequential halving
            preference[visits < visits.max()] = -np.inf
        moves[root] = options[preference.argmax()].move

        target[:] = np.exp(target - target.max())
        target /= target.sum()
        if not node.solved:
            completed_q = np.array([edge.q if edge.visits else mixed_value for edge in options])
            values[root] = (target * completed_q).sum()
    return moves, values, policy


@numba.njit(cache=True, inline="always")
def _is_proven_loss(edge: Array, rule: Rule) -> bool:
    return bool(edge["solved"] and edge["q"] <= TOLERANCE - rule.bound)


@numba.njit(cache=True, inline="always")
def _may_be_best(root: Array, edge: Array, rule: Rule) -> bool:
    """Whether this move can still be the root's best, given what is proven."""
    if root["solved"]:
        return bool(edge["solved"] and edge["q"] >= root["value"] - TOLERANCE)
    return not _is_proven_loss(edge, rule)


@numba.njit(cache=True, inline="always")
def _scaled(value: Array, game: Array) -> Array:
    """Map a value from the game's range of Q-values to [0, 1]."""
    return (value - game["low"]) / max(game["high"] - game["low"], 1e-8)  # type: ignore[no-any-return]


@numba.njit(cache=True, inline="always")
def _sample_chance(options: Array, game: Array) -> int:
    """Sample a chance node's outcome by its probability."""
    # Knuth's 64-bit linear congruential generator, whose top 53 bits make a uniform number in [0, 1).
    game["random_state"] = game["random_state"] * 6364136223846793005 + 1442695040888963407
    remainder = ((game["random_state"] >> 11) & (2**53 - 1)) / 2**53
    for place in range(len(options)):
        remainder -= options[place].prior
        if remainder < 0:
            return place
    return len(options) - 1


@numba.njit(cache=True, inline="always")
def _puct(node: Array, options: Array, game: Array, rule: Rule) -> int:
    """The move that maximises Q + c * prior * sqrt(N) / (1 + n). An unvisited move's Q is its node's value."""
    weight = rule.exploration * math.sqrt(node["visits"])
    chosen, best = 0, -np.inf
    for place in range(len(options)):
        edge = options[place]
        q = edge.q if edge.visits else node["value"]
        score = _scaled(q, game) + weight * edge.prior / (1 + edge.visits)
        if score > best and not _is_proven_loss(edge, rule):
            chosen, best = place, score
    return chosen


@numba.njit(cache=True, inline="always")
def _completed_sigma(node: Array, options: Array, game: Array, rule: Rule, sigma: Array) -> float:
    """Fill `sigma` with sigma(q) of the completed Q-values. Returns v_mix, which stands for an unvisited move's Q."""
    total_visits = 0
    max_visits = 0
    visited_prior = 0.0
    weighted_q = 0.0
    for edge in options:
        if edge.visits:
            total_visits += edge.visits
            max_visits = max(max_visits, edge.visits)
            visited_prior += edge.prior
            weighted_q += edge.prior * edge.q
    searched = total_visits * weighted_q / visited_prior if total_visits else 0.0
    mixed_value = (node["estimate"] + searched) / (1 + total_visits)
    for place in range(len(options)):
        edge = options[place]
        q = edge.q if edge.visits else mixed_value
        sigma[place] = (VISIT_OFFSET + max_visits) * rule.value_scale * _scaled(q, game)
    return float(mixed_value)


@numba.njit(cache=True, inline="always")
def _gumbel_root(
    node: Array, options: Array, game: Array, rule: Rule, due_visits: int, noise: Array, scratch: Array
) -> int:
    """Sequential halving: of the moves with `due_visits` visits, the one with the largest g + logit + sigma(q).

    If those are all proven losses, the turn passes to the most visited of the moves that have fewer visits.
    """
    _completed_sigma(node, options, game, rule, scratch)
    chosen, best = 0, (-np.inf, -np.inf)
    for place in range(len(options)):
        edge = options[place]
        rank = float(edge.visits if edge.visits <= due_visits else -edge.visits)
        if rank >= best[0] and not _is_proven_loss(edge, rule):
            score = (rank, noise[place] + math.log(edge.prior) + scratch[place])
            if score > best:
                chosen, best = place, score
    return chosen


@numba.njit(cache=True, inline="always")
def _likeliest(options: Array) -> int:
    chosen = 0
    for place in range(1, len(options)):
        chosen = place if options[place].prior > options[chosen].prior else chosen
    return chosen


@numba.njit(cache=True, inline="always")
def _gumbel_interior(node: Array, options: Array, game: Array, rule: Rule, scratch: Array) -> int:
    """Gumbel's rule below the root: the move whose share of the visits is furthest behind the improved policy."""
    _completed_sigma(node, options, game, rule, scratch)
    max_sigma = -np.inf
    for place in range(len(options)):
        max_sigma = max(max_sigma, scratch[place])
    total_weight = 0.0
    total_visits = 0
    for place in range(len(options)):
        scratch[place] = options[place].prior * math.exp(scratch[place] - max_sigma)
        total_weight += scratch[place]
        total_visits += options[place].visits
    chosen, best = 0, -np.inf
    for place in range(len(options)):
        score = scratch[place] / total_weight - options[place].visits / (1 + total_visits)
        if score > best and not _is_proven_loss(options[place], rule):
            chosen, best = place, score
    return chosen
