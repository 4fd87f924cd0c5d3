"""An actor's side of `Algorithm.max_lag`: it plays unrolls only once the replay server has reserved room for them."""

import numpy as np

from actors.weights import WeightsClient
from protocol.lag import Reserve, Reserved
from protocol.tables import Chunks
from protocol.transport.client import ReplayClient
from protocol.transport.wire import Message


class Reservation:
    """Room in a queue for one unroll of each of an actor's environments. It asks for the next as it uses one up."""

    def __init__(self, request: Reserve, replay: ReplayClient, weights: WeightsClient) -> None:
        self.table = request.table
        self._request = request
        self._replay = replay
        self._weights = weights
        self._count = 0  # unrolls granted
        self._version = 0  # the weights for which they were granted
        self._first_environment = 0  # a partial grant goes to each environment in turn
        self.renew()

    @property
    def granted(self) -> bool:
        """Whether the actor may play: it has room, and weights that are new enough for that room."""
        return self._count > 0 and self._weights.info.version >= self._version

    def renew(self) -> None:
        """Ask for room for the next unrolls. The server replies once there is some."""
        self._count = 0
        self._replay.channel.send(self._request, on_reply=self._on_reserved)

    def _on_reserved(self, reply: Message) -> None:
        self._count = reply.body(Reserved).count
        self._version = reply.header.weights_version
        self._replay.newest_weights = self._version

    def admitted(self, unrolls: Chunks) -> Chunks:
        """Keep as many of these unrolls, one for each environment, as were granted."""
        assert unrolls.lengths is not None and unrolls.item is not None
        environments = len(unrolls.lengths)
        if self._count >= environments:
            return unrolls
        kept = (np.arange(environments) - self._first_environment) % environments < self._count
        self._first_environment += self._count
        kept_rows = kept.repeat(unrolls.lengths)
        rows = {name: column[kept_rows] for name, column in unrolls.rows.items()}
        return Chunks(rows, unrolls.lengths[kept], unrolls.item[kept_rows])
