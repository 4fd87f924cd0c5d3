"""Encoders for the parts of varying length. No weight depends on a row's place, unless its set is `ordered`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from protocol.interfaces.task import Part

ROW_FEATURES = 32
MESSAGE_ROUNDS = 3
WORD_FEATURES = 16
WORD_BYTES = 3  # of a word's number. Each has a table, and the word is the sum of their entries
WINDOW = 3  # words that are read together


def pooled(rows: Tensor, present: Tensor) -> Tensor:
    """The mean and the maximum of rows, [..., rows, features], which are 0 where absent, and their count's logarithm.

    present: [..., rows, 1].
    """
    count = present.sum(-2)
    return torch.cat([rows.sum(-2) / count.clamp(min=1), rows.amax(-2), count.log1p()], -1)


class MessageRound(nn.Module):
    """Each node sums messages along its edges, of both directions, and is changed by them (Gilmer et al., 2017)."""

    def __init__(self, edge_features: int) -> None:
        super().__init__()
        self.messages = nn.Linear(2 * ROW_FEATURES + edge_features, 2 * ROW_FEATURES)
        self.update = nn.Linear(3 * ROW_FEATURES, ROW_FEATURES)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """nodes: [graphs, nodes, ROW_FEATURES]. edges: [graphs, edges, 3 + edge_features]."""
        tail, head = (edges[:, :, end : end + 1].long().expand(-1, -1, ROW_FEATURES) for end in (1, 2))
        inputs = torch.cat([nodes.gather(1, tail), nodes.gather(1, head), edges[:, :, 3:]], 2)
        forwards, backwards = (self.messages(inputs).relu() * edges[:, :, :1]).float().chunk(2, 2)
        nothing = torch.zeros_like(nodes, dtype=torch.float32)
        received = nothing.scatter_add(1, head, forwards), nothing.scatter_add(1, tail, backwards)
        # A logarithm, so that a node with hundreds of edges does not drown the others.
        change: Tensor = self.update(torch.cat([nodes, *(sums.log1p() for sums in received)], 2))
        return (nodes + change).relu()


class SetEncoder(nn.Module):
    """One network for all rows, and pooling (Zaheer et al., 2017). Each row also sees a `context` of that width."""

    def __init__(self, part: Part, history: int, context: int, edges: Part | None) -> None:
        super().__init__()
        self._ordered = part.ordered
        self.first = nn.Linear(part.frame.shape[1] - 1, ROW_FEATURES)
        self.context = nn.Linear(context, ROW_FEATURES, bias=False) if context else None
        self.second = nn.Linear(ROW_FEATURES, ROW_FEATURES)
        self.rounds = nn.ModuleList(MessageRound(edges.frame.shape[1] - 3) for _ in range(MESSAGE_ROUNDS) if edges)
        self.features = history * (2 * ROW_FEATURES + 1 + part.ordered * math.prod(part.frame.shape))
        for layer in (self.first, self.second):
            nn.init.orthogonal_(layer.weight, 2**0.5)

    def forward(self, frames: Tensor, context: Tensor | None, edges: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the set's features, and those of each of its newest rows, [batch, rows, ROW_FEATURES]."""
        present, values = frames[..., :1], frames[..., 1:]
        rows = self.first(values)
        if self.context is not None:
            rows = rows + self.context(context)[:, None, None]
        rows = self.second(rows.relu()).relu()
        if edges is not None:
            nodes = rows.flatten(0, 1)
            for message_round in self.rounds:
                nodes = message_round(nodes, edges.flatten(0, 1))
            rows = nodes.reshape_as(rows)
        rows = rows * present
        features = pooled(rows, present).flatten(1)
        return torch.cat([features, frames.flatten(1)], 1) if self._ordered else features, rows[:, -1]


class WordsEncoder(nn.Module):
    """Reads each word with its neighbours and its place in the text, and pools the results (Kim, 2014)."""

    def __init__(self, history: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORD_BYTES * 256, WORD_FEATURES)
        nn.init.normal_(self.embedding.weight, std=WORD_BYTES**-0.5)
        self.window = nn.Linear(WINDOW * WORD_FEATURES + 2, ROW_FEATURES)
        nn.init.orthogonal_(self.window.weight, 2**0.5)
        self.features = history * (2 * ROW_FEATURES + 1)

    def forward(self, numbers: Tensor) -> Tensor:
        """numbers: [batch, history, words]."""
        numbers = numbers.long()
        present = (numbers != 0).float()[..., None]
        entries = torch.stack([numbers // 256**byte % 256 + 256 * byte for byte in range(WORD_BYTES)], -1)
        words = self.embedding(entries).sum(-2) * present
        before = functional.pad(words[:, :, :-1], (0, 0, 1, 0))
        after = functional.pad(words[:, :, 1:], (0, 0, 0, 1))
        place = present.cumsum(2)
        inputs = torch.cat([before, words, after, place.log1p(), (present.sum(2, keepdim=True) - place).log1p()], -1)
        return pooled(self.window(inputs).relu() * present, present).flatten(1)
