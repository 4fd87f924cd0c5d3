"""AlphaZero's model for the search: the game's own rules, and a network that evaluates the positions."""

from collections.abc import Callable, Sequence

import numba
import numpy as np

from protocol.interfaces.game import CHANCE, Game
from protocol.interfaces.task import Situation
from protocol.transport.packing import Array
from repertory.search.loop import value_bound
from repertory.search.tree import Nodes, Tree, with_room

# Maps observations, [n, *frame], to logits, [n, actions], and values in units of the game's `max_return`, [n].
Evaluate = Callable[[Array], Sequence[Array]]


class GameModel:
    """Expands nodes by playing moves. It serves one search at a time, and keeps the game state of each of its nodes."""

    def __init__(self, game: Game, evaluate: Evaluate) -> None:
        self._game = game
        self._evaluate = evaluate

    def root(self, situation: Situation, random: np.random.Generator) -> Tree:
        states = situation.states
        assert states is not None
        self._node_count = 0
        self._states = states[:0]
        self._sides = np.zeros(0)  # the sign that turns player 0's return into that of the player to move
        self._scores = np.zeros(0)  # player 0's return so far, in units of `max_return`
        roots = self._add(states, parents=np.arange(len(states)))  # a root is its own parent, so its reward is 0
        return Tree(roots, value_bound(self._game), random)

    def expand(self, parents: Array, moves: Array) -> Nodes:
        return self._add(self._game.play(self._states[parents], moves), parents)

    def observations(self, nodes: Array) -> Array:
        """The observations, [n, *frame], at some nodes of the current search, [n]."""
        return self._game.inspect(self._states[nodes]).observation

    def _add(self, states: Array, parents: Array) -> Nodes:
        """Store `states` under the next node numbers, and evaluate those in which a player is to move."""
        positions = self._game.inspect(states)
        sides = positions.side
        scores = positions.score / self._game.max_return
        self._store(states, sides, scores)

        deciding = positions.mover >= 0
        if deciding.any():
            network_logits, network_values = self._evaluate(positions.observation.compress(deciding, axis=0))
        else:
            network_logits, network_values = np.zeros((0, 1), np.float32), np.zeros(0, np.float32)
        logits, values = _gather_outputs(
            deciding, positions.counts, positions.moves, positions.chances, network_logits, network_values
        )
        parent_sides = self._sides[parents]
        reward = parent_sides * (scores - self._scores[parents])
        discount = parent_sides * sides
        return Nodes(reward, discount, values, positions.mover == CHANCE, positions.counts, positions.moves, logits)

    def _store(self, states: Array, sides: Array, scores: Array) -> None:
        new = slice(self._node_count, self._node_count + len(states))
        self._node_count = new.stop
        self._states = with_room(self._states, self._node_count)
        self._sides = with_room(self._sides, self._node_count)
        self._scores = with_room(self._scores, self._node_count)
        self._states[new] = states
        self._sides[new] = sides
        self._scores[new] = scores


@numba.njit(cache=True)
def _gather_outputs(
    deciding: Array, counts: Array, moves: Array, chances: Array, network_logits: Array, network_values: Array
) -> tuple[Array, Array]:
    """Return each legal move's logit, [sum of counts], and each position's value, [positions].

    The network's outputs have a row only for each position that is `deciding`. Any other has the value 0, and the log
    probabilities of its chance outcomes as logits.
    """
    logits = np.empty(len(moves), np.float32)
    values = np.zeros(len(deciding))
    row = 0
    first = 0
    for position in range(len(deciding)):
        for place in range(first, first + counts[position]):
            logits[place] = network_logits[row, moves[place]] if deciding[position] else np.log(chances[place])
        first += counts[position]
        if deciding[position]:
            values[position] = network_values[row]
            row += 1
    return logits, values
