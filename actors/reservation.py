"""An actor's side of `Algorithm.max_lag`: it plays unrolls only once the replay server has reserved room for them."""

import math

import numpy as np

from actors.weights import WeightsClient
from protocol.interfaces.algorithm import Algorithm
from protocol.messages import Reserve, Reserved
from protocol.settings import Section
from protocol.tables import Chunks
from protocol.transport.client import ReplayClient
from protocol.transport.wire import Message


def group_sizes(algorithm: Algorithm[Section], copies: int = 0) -> list[int]:
    """The sizes of the groups in which an actor's environments take turns, so that each group's unrolls fit the bound.

    A learner that lacks a batch leaves room for `max_lag` batches and for what it lacks. That is at least one unroll,
    or with groups of one size, their greatest common divisor with the batch.
    `copies`, if given, stands in for `actors.environments`.
    """
    environments = copies or algorithm.run.actors.environments
    if algorithm.max_lag is None:
        return [environments]
    learner = algorithm.run.learner
    batch = math.ceil(learner.batch_size / learner.count) * learner.count
    divisor = math.gcd(environments, batch)
    if environments <= algorithm.max_lag * batch + divisor:
        return [environments]
    groups = math.ceil(environments / (algorithm.max_lag * batch or divisor))
    return [len(group) for group in np.array_split(np.arange(environments), groups)]


class Reservation:
    """Room in a queue for one unroll of each environment of a group. Each `renew` passes the turn to the next group."""

    def __init__(self, table: str, slot: int, replay: ReplayClient, weights: WeightsClient) -> None:
        self.table = table
        self.wanted_copies = 0  # how many the run wants each actor to have, or 0 if it has not said
        self._turn = -1  # the index of the group that the room is for
        self._requests: list[Reserve] = []  # one for each group
        self._slot = slot
        self._replay = replay
        self._weights = weights
        self._count = 0  # unrolls granted
        self._version = 0  # the weights for which they were granted

    def join(self, environments: int) -> int:
        """Add a group to those that take turns, and return its index."""
        self._requests.append(Reserve(self.table, environments, self._slot))
        return len(self._requests) - 1

    def granted(self, group: int) -> bool:
        """Whether the group may play: the room is its own, and the weights are new enough for that room."""
        return group == self._turn and self._count > 0 and self._weights.info.version >= self._version

    def renew(self) -> None:
        """Ask for room for the next unrolls. The server replies once there is some."""
        self._count = 0
        self._turn = (self._turn + 1) % len(self._requests)
        self._replay.channel.send(self._requests[self._turn], on_reply=self._on_reserved)

    def _on_reserved(self, reply: Message) -> None:
        reserved = reply.body(Reserved)
        self._count = reserved.count
        self.wanted_copies = reserved.copies
        self._version = reply.header.weights_version
        self._replay.newest_weights = self._version

    def admitted(self, unrolls: Chunks) -> Chunks:
        """Keep as many of these unrolls, one for each environment, as were granted.

        That is all of them, unless a restart or a resize has left a synchronous queue with room for only some.
        Those that an actor sends as it leaves need no grant.
        """
        assert unrolls.lengths is not None and unrolls.item is not None
        environments = len(unrolls.lengths)
        if not 0 < self._count < environments:
            return unrolls
        kept = np.arange(environments) < self._count
        kept_rows = kept.repeat(unrolls.lengths)
        rows = {name: column[kept_rows] for name, column in unrolls.rows.items()}
        return Chunks(rows, unrolls.lengths[kept], unrolls.item[kept_rows])
