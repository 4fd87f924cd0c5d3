"""Which edge a simulation follows, and what a finished search concludes.

PUCT is AlphaZero's (Silver et al., 2018). Gumbel is from Danihelka et al., 2022, whose equations are cited by name.
Both see values scaled to [0, 1], and neither follows a move that is proven to lose.
"""

import math
from functools import cache
from typing import NamedTuple

import numba
import numpy as np

from protocol.transport.packing import Array
from repertory.search.tree import ROUNDING

VISIT_OFFSET = 50.0  # Gumbel's c_visit


class Rule(NamedTuple):
    gumbel: bool
    exploration: float  # PUCT's c
    value_scale: float  # Gumbel's c_scale
    bound: float  # the tree's
    simulations: int


@cache
def halving_schedule(candidates: int, simulations: int) -> Array:
    """[candidates + 1, simulations]: with m candidates, simulation t takes one that has `schedule[m, t]` visits.

    Sequential halving gives each phase an equal budget, and keeps the better half after it.
    """
    schedule = np.zeros((candidates + 1, simulations), np.int64)
    for count in range(1, candidates + 1):
        phases, alive, visits = max(1, math.ceil(math.log2(count))), count, 0
        row: list[int] = []
        while len(row) < simulations:
            for _ in range(max(1, simulations // (phases * alive))):
                row += [visits] * alive
                visits += 1
            alive = max(min(2, count), alive // 2)
        schedule[count] = row[:simulations]
    return schedule


@numba.njit(cache=True)
def select(nodes: Array, edges: Array, games: Array, rule: Rule, schedule: Array, noise: Array) -> Array:
    """For each game with simulations left, the edge where its next one leaves the tree or meets a solved node.

    noise: [root edges], Gumbel variables.
    """
    ends, count = np.empty(len(games), np.int64), 0
    scratch = np.empty(64)
    for root in range(len(games)):
        game = games[root]
        if game.simulations >= rule.simulations or nodes[root].solved:
            continue
        index = game.start
        while True:
            node = nodes[index]
            own = edges[node.first : node.stop]
            if len(own) > len(scratch):
                scratch = np.empty(2 * len(own))
            if node.chance:
                place = _sample(own, game)
            elif not rule.gumbel:
                place = _puct(node, own, game, rule)
            elif index == root:
                due = schedule[min(len(own), len(schedule) - 1), game.simulations]
                place = _halving(node, own, game, rule, due, noise[node.first :], scratch)
            else:
                place = _behind_policy(node, own, game, rule, scratch)
            index = own[place].child
            if index < 0 or own[place].solved:
                break
        ends[count] = node.first + place
        count += 1
    return ends[:count]


@numba.njit(cache=True)
def policy_output(nodes: Array, edges: Array, games: Array, rule: Rule, noise: Array) -> tuple[Array, Array, Array]:
    """Each game's move and value, and the policy target as [root edges].

    PUCT's move is drawn from its visits. With the temperature as the scale of `noise`, that is one argmax too.
    """
    moves, values, policy = np.zeros(len(games), np.int64), np.zeros(len(games)), np.zeros(len(noise))
    for root in range(len(games)):
        node, game = nodes[root], games[root]
        own, weights = edges[node.first : node.stop], policy[node.first : node.stop]
        values[root] = node.value
        if not len(own):
            continue
        sound = np.array([_is_sound(node, edge, rule) for edge in own])
        visits = np.array([edge.visits for edge in own])
        visits *= sound
        unvisited = _completed_bonus(node, own, game, rule, weights)
        for place, edge in enumerate(own):
            if rule.gumbel or not visits.any():
                weights[place] = math.log(edge.prior) + (weights[place] if rule.gumbel else 0.0)
            else:
                weights[place] = math.log(edge.visits) if edge.visits else -np.inf
        weights[~sound] = -np.inf
        preference = weights + noise[node.first : node.stop]
        if node.solved and abs(node.value) >= rule.bound - ROUNDING:  # win soon, or lose late
            for proven in np.flatnonzero(sound):
                preference[proven] -= 1e6 * node.value * nodes[own[proven].child].distance
        elif rule.gumbel and not node.solved:
            preference[visits < visits.max()] = -np.inf
        moves[root] = own[preference.argmax()].move
        weights[:] = np.exp(weights - weights.max())
        weights /= weights.sum()
        if not node.solved:
            completed = np.array([edge.q if edge.visits else unvisited for edge in own])
            values[root] = (weights * completed).sum()
    return moves, values, policy


@numba.njit(cache=True, inline="always")
def _loses(edge: Array, rule: Rule) -> bool:
    return bool(edge["solved"] and edge["q"] <= ROUNDING - rule.bound)


@numba.njit(cache=True, inline="always")
def _is_sound(root: Array, edge: Array, rule: Rule) -> bool:
    """Whether the proofs leave this move as one that may be the best."""
    if root["solved"]:
        return bool(edge["solved"] and edge["q"] >= root["value"] - ROUNDING)
    return not _loses(edge, rule)


@numba.njit(cache=True, inline="always")
def _scaled(value: Array, game: Array) -> Array:
    return (value - game["low"]) / max(game["high"] - game["low"], 1e-8)  # type: ignore[no-any-return]


@numba.njit(cache=True, inline="always")
def _sample(own: Array, game: Array) -> int:
    # Knuth's 64-bit linear congruential generator, of which the top 53 bits are used.
    game["luck"] = game["luck"] * 6364136223846793005 + 1442695040888963407
    left = ((game["luck"] >> 11) & (2**53 - 1)) / 2**53
    for place in range(len(own)):
        left -= own[place].prior
        if left < 0:
            return place
    return len(own) - 1


@numba.njit(cache=True, inline="always")
def _puct(node: Array, own: Array, game: Array, rule: Rule) -> int:
    """A move that is not yet tried is taken to be worth what its node is."""
    weight = rule.exploration * math.sqrt(node["visits"])
    chosen, best = 0, -np.inf
    for place in range(len(own)):
        edge = own[place]
        score = _scaled(edge.q if edge.visits else node["value"], game) + weight * edge.prior / (1 + edge.visits)
        if score > best and not _loses(edge, rule):
            chosen, best = place, score
    return chosen


@numba.njit(cache=True, inline="always")
def _completed_bonus(node: Array, own: Array, game: Array, rule: Rule, bonus: Array) -> float:
    """Fills `bonus` with sigma of the completed Q-values. Returns v_mix, which stands in for an unvisited move's Q."""
    visits, most, prior, weighted = 0, 0, 0.0, 0.0
    for edge in own:
        if edge.visits:
            visits, most = visits + edge.visits, max(most, edge.visits)
            prior, weighted = prior + edge.prior, weighted + edge.prior * edge.q
    mixed = (node["estimate"] + (visits * weighted / prior if visits else 0.0)) / (1 + visits)
    for place in range(len(own)):
        edge = own[place]
        bonus[place] = (VISIT_OFFSET + most) * rule.value_scale * _scaled(edge.q if edge.visits else mixed, game)
    return float(mixed)


@numba.njit(cache=True, inline="always")
def _halving(node: Array, own: Array, game: Array, rule: Rule, due: int, noise: Array, scratch: Array) -> int:
    """The best of the moves with `due` visits. A proven loss gives its turn to the next best behind it."""
    _completed_bonus(node, own, game, rule, scratch)
    chosen, best = 0, (-np.inf, -np.inf)
    for place in range(len(own)):
        edge = own[place]
        turn = float(edge.visits if edge.visits <= due else -edge.visits)
        score = (turn, noise[place] + math.log(edge.prior) + scratch[place])
        if score > best and not _loses(edge, rule):
            chosen, best = place, score
    return chosen


@numba.njit(cache=True, inline="always")
def _behind_policy(node: Array, own: Array, game: Array, rule: Rule, scratch: Array) -> int:
    """Below the root: the move whose share of the visits lags the improved policy most."""
    _completed_bonus(node, own, game, rule, scratch)
    peak, total, visits = -np.inf, 0.0, 0
    for place in range(len(own)):
        peak = max(peak, scratch[place])
    for place in range(len(own)):
        scratch[place] = own[place].prior * math.exp(scratch[place] - peak)
        total, visits = total + scratch[place], visits + own[place].visits
    chosen, best = 0, -np.inf
    for place in range(len(own)):
        score = scratch[place] / total - own[place].visits / (1 + visits)
        if score > best and not _loses(own[place], rule):
            chosen, best = place, score
    return chosen
