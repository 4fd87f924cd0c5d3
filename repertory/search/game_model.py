"""AlphaZero's model: the game's own rules, and a network that judges the positions."""

from collections.abc import Callable, Sequence

import numba
import numpy as np

from protocol.game import CHANCE, Game
from protocol.task import Situation
from protocol.transport.packing import Array
from repertory.search.loop import value_bound
from repertory.search.tree import Nodes, Tree, with_room

# Observations, [n, *frame], to logits, [n, actions], and values in units of the game's `max_return`, [n].
Evaluate = Callable[[Array], Sequence[Array]]


class GameModel:
    """For one search. It keeps each node's state, under the node's number."""

    def __init__(self, game: Game, evaluate: Evaluate) -> None:
        self._game, self._evaluate = game, evaluate

    def root(self, situation: Situation, random: np.random.Generator) -> Tree:
        states = situation.states
        assert states is not None
        self._count = 0
        self._states, self._side, self._score = states[:0], np.zeros(0), np.zeros(0)
        return Tree(self._add(states, np.arange(len(states))), value_bound(self._game), random)

    def expand(self, parents: Array, moves: Array) -> Nodes:
        return self._add(self._game.play(self._states[parents], moves), parents)

    def observations(self, nodes: Array) -> Array:
        return self._game.inspect(self._states[nodes]).observation

    def _add(self, states: Array, parents: Array) -> Nodes:
        positions = self._game.inspect(states)
        side, score = positions.side, positions.score / self._game.max_return
        first, self._count = self._count, self._count + len(states)
        self._states, self._side, self._score = (
            with_room(column, self._count) for column in (self._states, self._side, self._score)
        )
        new = slice(first, self._count)
        self._states[new], self._side[new], self._score[new] = states, side, score

        deciding, judged = positions.mover >= 0, (np.zeros((0, 1), np.float32), np.zeros(0, np.float32))
        if deciding.any():
            judged = self._evaluate(positions.observation.compress(deciding, axis=0))  # type: ignore[assignment]
        logits, value = _spread(deciding, positions.counts, positions.moves, positions.chances, *judged)
        before = self._side[parents]
        reward = before * (score - self._score[parents])
        return Nodes(reward, before * side, value, positions.mover == CHANCE, positions.counts, positions.moves, logits)


@numba.njit(cache=True)
def _spread(
    deciding: Array, counts: Array, moves: Array, chances: Array, all_logits: Array, values: Array
) -> tuple[Array, Array]:
    """Each legal move's logit and each position's value, from the network's rows for those where a player decides."""
    logits, value = np.empty(len(moves), np.float32), np.zeros(len(deciding))
    row = first = 0
    for position in range(len(deciding)):
        for place in range(first, first + counts[position]):
            logits[place] = all_logits[row, moves[place]] if deciding[position] else np.log(chances[place])
        first += counts[position]
        if deciding[position]:
            value[position], row = values[row], row + 1
    return logits, value
