"""MuZero's model for the search: networks stand in for the rules, and only the root knows which moves are legal."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from protocol.interfaces.task import Situation
from protocol.transport.packing import Array
from repertory.search.tree import Nodes, Tree


class LearnedModel:
    """Expands nodes with the dynamics network. Row n of `hidden`, on `device`, is the hidden state of node n.

    initial: maps the observations' `Situation.frames` to hidden states, logits and values.
    recurrent: maps hidden states and moves to the same three, then rewards, and the expected sign of the discount,
        which is -1 if the player to move changes and 1 if not.
    bound: the `Tree.bound` of its searches.
    """

    def __init__(
        self,
        initial: Callable[..., Sequence[Tensor]],
        recurrent: Callable[[Tensor, Tensor], Sequence[Tensor]],
        gamma: float,
        bound: float,
        device: torch.device,
    ) -> None:
        self._initial = initial
        self._recurrent = recurrent
        self._gamma = gamma
        self._bound = bound
        self._device = device
        self.hidden = torch.empty(0)

    def root(self, situation: Situation, random: np.random.Generator) -> Tree:
        self._node_count = 0
        states, *outputs = self._initial(*map(self._to_device, situation.frames.values()))
        self._store(states)
        logits, value = (output.cpu().numpy() for output in outputs)
        games, actions = logits.shape
        legal = np.ones(logits.shape, np.bool_) if situation.legal is None else situation.legal
        self._all_moves = np.tile(np.arange(actions), games)
        roots = Nodes(
            reward=np.zeros_like(value),
            discount=np.zeros_like(value),
            value=value,
            chance=np.zeros(games, np.bool_),
            counts=legal.sum(1),
            moves=self._all_moves[legal.ravel()],
            logits=logits[legal],
        )
        return Tree(roots, self._bound, random)

    def expand(self, parents: Array, moves: Array) -> Nodes:
        parent_states = self.hidden.index_select(0, self._to_device(parents))
        states, *outputs = self._recurrent(parent_states, self._to_device(moves))
        self._store(states)
        logits, value, reward, sign = (output.cpu().numpy() for output in outputs)
        nodes, actions = logits.shape
        return Nodes(
            reward=reward,
            discount=self._gamma * sign,
            value=value,
            chance=np.zeros(nodes, np.bool_),
            counts=np.full(nodes, actions),
            moves=self._all_moves[: logits.size],
            logits=logits.ravel(),
        )

    def _to_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _store(self, states: Tensor) -> None:
        """Keep hidden states under the next node numbers, and grow `hidden` if it is full."""
        first = self._node_count
        self._node_count += len(states)
        if self._node_count > len(self.hidden):
            grown = states.new_empty(2 * self._node_count, *states.shape[1:])
            if first:
                grown[:first] = self.hidden[:first]
            self.hidden = grown
        self.hidden[first : self._node_count] = states
