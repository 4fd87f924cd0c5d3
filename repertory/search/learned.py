"""MuZero's model: networks that stand in for the rules. Only the root knows which moves are legal."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from protocol.task import Situation
from protocol.transport.packing import Array
from repertory.search.tree import Nodes, Tree


class LearnedModel:
    """It keeps each node's hidden state in one tensor on `device`, under the node's number.

    initial: observations to hidden states, logits and values.
    recurrent: hidden states and moves to the same three, then rewards and the expected sign of the next mover.
    """

    def __init__(
        self,
        initial: Callable[[Tensor], Sequence[Tensor]],
        recurrent: Callable[[Tensor, Tensor], Sequence[Tensor]],
        gamma: float,
        bound: float,
        device: torch.device,
    ) -> None:
        self._initial, self._recurrent = initial, recurrent
        self._gamma, self._bound, self._device = gamma, bound, device
        self.hidden = torch.empty(0)

    def root(self, situation: Situation, random: np.random.Generator) -> Tree:
        self._count = 0
        logits, value = self._keep(*self._initial(self._to_device(situation.observation)))
        legal = np.ones(logits.shape, np.bool_) if situation.legal is None else situation.legal
        self._moves = np.tile(np.arange(legal.shape[1]), len(legal))
        nothing, never = np.zeros_like(value), np.zeros(len(value), np.bool_)
        roots = Nodes(nothing, nothing, value, never, legal.sum(1), self._moves[legal.ravel()], logits[legal])
        return Tree(roots, self._bound, random)

    def expand(self, parents: Array, moves: Array) -> Nodes:
        states = self.hidden.index_select(0, self._to_device(parents))
        logits, value, reward, sign = self._keep(*self._recurrent(states, self._to_device(moves)))
        counts, never = np.full(len(logits), logits.shape[1]), np.zeros(len(value), np.bool_)
        return Nodes(reward, self._gamma * sign, value, never, counts, self._moves[: logits.size], logits.ravel())

    def _to_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _keep(self, states: Tensor, *outputs: Tensor) -> list[Array]:
        """The states stay on the device, and the rest comes to the host."""
        first, self._count = self._count, self._count + len(states)
        if self._count > len(self.hidden):
            kept, self.hidden = self.hidden[:first], states.new_empty(2 * self._count, *states.shape[1:])
            if first:
                self.hidden[:first] = kept
        self.hidden[first : self._count] = states
        return [output.cpu().numpy() for output in outputs]
