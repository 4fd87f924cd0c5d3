"""Sends what one task's environments have played to the replay server."""

import numpy as np

from actors.chunker import divided
from protocol.finite import FINITE_FIELDS, check_finite
from protocol.interfaces.algorithm import Algorithm
from protocol.messages import Episode
from protocol.settings import Section
from protocol.tables import Chunks
from protocol.transport.client import ReplayClient
from protocol.transport.packing import Array

# Messages that may await the server's acknowledgement. This hides the round trip, and bounds memory if it is down.
MAX_UNACKNOWLEDGED = 8
# Episode results travel in a message's header, which fits this many even if each has the most statistics allowed.
EPISODES_IN_MESSAGE = 200


def first_items(chunks: Chunks) -> Array:
    """[chunks]: the index of the row that holds each chunk's first item."""
    assert chunks.lengths is not None and chunks.item is not None
    items = np.flatnonzero(chunks.item)
    return np.asarray(items[items.searchsorted(chunks.lengths.cumsum() - chunks.lengths)])


class Sender:
    """`multitask` says whether the run has other tasks too."""

    def __init__(self, algorithm: Algorithm[Section], multitask: bool, replay: ReplayClient) -> None:
        self._algorithm = algorithm
        self._task = algorithm.task.name if multitask else ""  # as ADD_TRAJECTORY_RESULT names it
        self._replay = replay
        self._bounded_queue = algorithm.bounded_queue()
        # The tables whose credit it needs. One that only the learner fills must not block it.
        self._tables: set[str] = set()

    @property
    def blocked(self) -> bool:
        """Whether play must wait for acknowledgements, or for a table's credit."""
        replay = self._replay
        return replay.unacknowledged >= MAX_UNACKNOWLEDGED or not self._tables.isdisjoint(replay.without_credit())

    def add(self, played: Chunks) -> None:
        """Let the algorithm turn played rows, which have the column `version`, into rows of its tables."""
        for part in divided(played, self._algorithm.run.replay.capacity):
            self._add(part, self._algorithm.cut.steps_in(part))

    def add_relabelled(self, chunks: Chunks, version: int) -> None:
        """As `add`, for steps that were sent before under their own goals, and so are not counted again."""
        chunks.rows["version"] = np.full(len(chunks.rows["last"]), version)
        for part in divided(chunks, self._algorithm.run.replay.capacity):
            self._add(part, steps=0)

    def _add(self, played: Chunks, steps: int) -> None:
        # The Gymnasium adapter checks its own values at each step. This covers a board game's, and the policy's.
        for name in played.rows:
            if name in FINITE_FIELDS:
                check_finite(self._algorithm.task.name, f"a step with {name!r}", played.rows[name])
        # An unroll's first `after` rows were played as the context of the one before, and so under its reservation.
        carried_over = self._algorithm.cut.after if self._bounded_queue else 0
        played.per_chunk["weights_version"] = played.rows.pop("version")[first_items(played) + carried_over]
        for table, chunks in self._algorithm.record(played).items():
            if table != self._bounded_queue:  # a reservation overrides its credit
                self._tables.add(table)
            self._replay.add(table, chunks, steps)
            steps = 0  # count the environment steps once, however many tables store them

    def add_results(self, episodes: list[Episode]) -> None:
        for start in range(0, len(episodes), EPISODES_IN_MESSAGE):
            self._replay.add_results(episodes[start : start + EPISODES_IN_MESSAGE], self._task)
