"""An actor's work on one task: it steps the environments with the policy, and sends their rows to replay."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch

from actors.chunker import chunker_for, divided
from actors.environments.factory import make_environments
from actors.reanalyse import Reanalyser
from actors.reservation import Reservation
from actors.weights import WeightsClient
from protocol.algorithm import Algorithm, Explore
from protocol.finite import FINITE_FIELDS, check_finite
from protocol.messages import Episode, ServerStatus
from protocol.settings import Section
from protocol.tables import Chunks
from protocol.transport.channel import Ticket
from protocol.transport.client import ReplayClient
from protocol.transport.packing import Array

GOLDEN_RATIO_STEP = (math.sqrt(5) - 1) / 2
# Episode results travel in a message's header, which fits this many even if each has the most statistics allowed.
EPISODES_IN_MESSAGE = 200


def exploration_ranks(slot: int, environments: int) -> Array:
    """[environments]: each environment's position in [0, 1) on a scale of exploration, such as Ape-X's epsilons.

    The positions are evenly spaced, and shifted for each actor's slot so that actors fill each other's gaps.
    """
    return (np.arange(environments) + slot * GOLDEN_RATIO_STEP % 1) / environments


def first_items(chunks: Chunks) -> Array:
    """[chunks]: the index of the row that holds each chunk's first item."""
    assert chunks.lengths is not None and chunks.item is not None
    items = np.flatnonzero(chunks.item)
    return np.asarray(items[items.searchsorted(chunks.lengths.cumsum() - chunks.lengths)])


class Runner(ABC):
    """Plays a group of environments, and sends their rows to replay.

    `task` is as ADD_TRAJECTORY_RESULT names it. `ranks` has each environment's `exploration_ranks`.
    """

    reanalyser: Reanalyser | None = None

    def __init__(
        self,
        algorithm: Algorithm[Section],
        task: str,
        weights: WeightsClient,
        replay: ReplayClient,
        reservation: Reservation | None,
        ranks: Array,
    ) -> None:
        self.count = len(ranks)
        # The tables that this runner inserts into. A table that only the learner fills must not block it.
        self.tables: set[str] = set()
        self._algorithm = algorithm
        self._task = task
        self._weights = weights
        self._replay = replay
        self._episodes: list[Episode] = []
        self._steps = 0
        self._reservation = reservation
        self._group = reservation.join(self.count) if reservation else 0

    @property
    def awaits_room(self) -> bool:
        """Whether `max_lag` keeps it from starting its next unrolls."""
        return self._reservation is not None and not self._reservation.granted(self._group)

    @abstractmethod
    def play(self) -> None:
        """Step every environment once, and send any chunks that this completes."""

    @abstractmethod
    def close(self) -> None: ...

    def _note_error(self, score: float, length: int, error: str) -> None:
        """Count an episode that ended because the environment raised."""
        self._episodes.append(Episode(score, length, error=error.encode("ascii", "replace")[:256].decode()))

    def _send(self, played: Chunks | None) -> None:
        """Send these chunks, if any, and the results of the episodes that have ended since the last call."""
        if played is not None:
            if self._reservation:
                played = self._reservation.admitted(played)
            for part in divided(played, self._algorithm.run.replay.capacity):
                self._add(part, self._algorithm.cut.steps_in(part))
        for start in range(0, len(self._episodes), EPISODES_IN_MESSAGE):
            self._replay.add_results(self._episodes[start : start + EPISODES_IN_MESSAGE], self._task)
        self._episodes = []

    def _add(self, played: Chunks, steps: int) -> None:
        """Let the algorithm turn played rows into rows of its tables, and insert those as `steps` environment steps."""
        # The Gymnasium adapter checks its own values at each step. This covers a board game's, and the policy's.
        for name in played.rows:
            if name in FINITE_FIELDS:
                check_finite(self._algorithm.task.name, f"a step with {name!r}", played.rows[name])
        # An unroll's first `after` rows were played as the context of the one before, and so under its reservation.
        carried_over = self._algorithm.cut.after if self._reservation else 0
        played.per_chunk["weights_version"] = played.rows.pop("version")[first_items(played) + carried_over]
        for table, chunks in self._algorithm.record(played).items():
            if not (self._reservation and table == self._reservation.table):  # a reservation overrides its credit
                self.tables.add(table)
            self._replay.add(table, chunks, steps)
            steps = 0  # count the environment steps once, however many tables store them


class TaskRunner(Runner):
    """Plays one task's environments. `multitask` says whether the run has other tasks too."""

    def __init__(
        self,
        algorithm: Algorithm[Section],
        multitask: bool,
        weights: WeightsClient,
        replay: ReplayClient,
        reservation: Reservation | None,
        ranks: Array,
        seeds: list[np.random.SeedSequence],
    ) -> None:
        run = algorithm.run
        environment_seed, exploration_seed = seeds
        super().__init__(algorithm, algorithm.task.name if multitask else "", weights, replay, reservation, ranks)
        self._environments = make_environments(
            run, algorithm.task, self.count, run.actors.opening_moves, algorithm.info_keys
        )
        self._environments.reset(environment_seed)
        explore = Explore(np.random.default_rng(exploration_seed), ranks)
        self._policy = algorithm.policy(weights.networks, explore)
        self._reanalysis = algorithm.reanalysis(weights.networks, explore)
        self.reanalyser = Reanalyser(self._reanalysis, replay) if self._reanalysis and not multitask else None
        self._status_request: Ticket | None = None
        self._chunker = chunker_for(algorithm.cut)

    def play(self) -> None:
        with torch.inference_mode():
            decision = self._policy.act(self._environments.situation, self._weights.info.progress)
        version = np.full(self._environments.count, self._weights.info.version)
        self._chunker.append(self._environments.step(decision.action) | decision.columns | {"version": version})
        self._episodes += self._environments.episodes()
        for score, length, error in self._environments.raised.values():
            self._note_error(score, length, error)
        if self.reanalyser:
            self.reanalyser.played(self._environments.count)
        elif self._reanalysis and self._reached_min_size(self._reanalysis.read.table):
            self.reanalyser = Reanalyser(self._reanalysis, self._replay)
        self._steps += 1
        if not self._chunker.full and self._steps % self._algorithm.run.actors.reload_every == 0:
            self._replay.refresh()
        while self._chunker.full:
            self._send(self._chunker.take())
            if self._reservation:
                self._reservation.renew()

    def _reached_min_size(self, table: str) -> bool:
        """Poll, without blocking, whether the table holds enough items to be sampled.

        A multi-task run starts reanalysing only then: one waiting sample request per task would fill the channel.
        """
        if self._status_request is None:
            self._status_request = self._replay.refresh()
            return False
        if not self._status_request.answered():
            return False
        request, self._status_request = self._status_request, None
        status = request.result().body(ServerStatus).tables[table]
        return status.inserted >= status.min_size

    def close(self) -> None:
        self._send(self._chunker.drain())
        self._environments.close()
