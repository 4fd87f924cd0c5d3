"""An actor's work on one task: its environments, its policy and its rows on their way to replay."""

import math

import numpy as np
import torch

from actors.chunker import chunker_for, divided
from actors.environments.factory import make_environments
from actors.reanalyse import Reanalyser
from actors.weights import WeightsClient
from protocol.algorithm import Algorithm, Explore
from protocol.finite import FINITE_FIELDS, check_finite
from protocol.messages import Episode, ServerStatus
from protocol.settings import Section
from protocol.tables import Chunks
from protocol.transport.channel import Ticket
from protocol.transport.client import ReplayClient
from protocol.transport.packing import Array

GOLDEN = (math.sqrt(5) - 1) / 2
# Results travel in a message's header, which has room for this many with the most statistics that one may have.
EPISODES_IN_MESSAGE = 200


def ranks(slot: int, environments: int) -> Array:
    """Evenly spread over [0, 1), and shifted for each slot so that actors fill each other's gaps."""
    return (np.arange(environments) + slot * GOLDEN % 1) / environments


def first_items(chunks: Chunks) -> Array:
    """[chunks]: the row of each one's oldest item."""
    assert chunks.lengths is not None and chunks.item is not None
    items = np.flatnonzero(chunks.item)
    return np.asarray(items[items.searchsorted(chunks.lengths.cumsum() - chunks.lengths)])


class TaskRunner:
    """Plays one task's environments. `multitask` says whether the run has other tasks too."""

    def __init__(
        self,
        algorithm: Algorithm[Section],
        multitask: bool,
        weights: WeightsClient,
        replay: ReplayClient,
        slot: int,
        seeds: list[np.random.SeedSequence],
    ) -> None:
        run, (games, exploration) = algorithm.run, seeds
        self.tables: set[str] = set()  # those that it feeds. One that the learner feeds must not hold it up
        self._algorithm, self._weights, self._replay = algorithm, weights, replay
        self._task = algorithm.task.name if multitask else ""  # as ADD_TRAJECTORY_RESULT names it
        self._environments = make_environments(
            run, algorithm.task, run.actors.environments, run.actors.opening_moves, algorithm.info_keys
        )
        self._environments.reset(games)
        explore = Explore(np.random.default_rng(exploration), ranks(slot, run.actors.environments))
        self._policy = algorithm.policy(weights.networks, explore)
        self._reanalysis = algorithm.reanalysis(weights.networks, explore)
        self.reanalyser = Reanalyser(self._reanalysis, replay) if self._reanalysis and not multitask else None
        self._status: Ticket | None = None
        self._chunker = chunker_for(algorithm.cut)
        self._episodes: list[Episode] = []
        self._steps = 0

    def play(self) -> None:
        with torch.inference_mode():
            decision = self._policy.act(self._environments.situation, self._weights.info.progress)
        version = np.full(self._environments.count, self._weights.info.version)
        self._chunker.append(self._environments.step(decision.action) | decision.columns | {"version": version})
        self._episodes += self._environments.episodes()
        if self.reanalyser:
            self.reanalyser.played(self._environments.count)
        elif self._reanalysis and self._gate_is_open(self._reanalysis.read.table):
            self.reanalyser = Reanalyser(self._reanalysis, self._replay)
        self._steps += 1
        if not self._chunker.full and self._steps % self._algorithm.run.actors.reload_every == 0:
            self._replay.refresh()
        while self._chunker.full:
            self._send(self._chunker.take())

    def _gate_is_open(self, table: str) -> bool:
        """One of many tasks asks for stored items only then: the requests that waited would fill the channel."""
        asked, self._status = self._status, self._status or self._replay.refresh()
        if asked is None or not asked.answered():
            return False
        self._status = None
        status = asked.result().body(ServerStatus).tables[table]
        return status.inserted >= status.min_size

    def _send(self, played: Chunks | None) -> None:
        if played is not None:
            for part in divided(played, self._algorithm.run.replay.capacity):
                self._add(part)
        for start in range(0, len(self._episodes), EPISODES_IN_MESSAGE):
            self._replay.add_results(self._episodes[start : start + EPISODES_IN_MESSAGE], self._task)
        self._episodes = []

    def _add(self, played: Chunks) -> None:
        # A Gymnasium environment's own values are checked as they come. Here are a board game's, and the policy's.
        for name in played.rows:
            if name in FINITE_FIELDS:
                check_finite(self._algorithm.task.name, f"a step with {name!r}", played.rows[name])
        steps = self._algorithm.cut.steps_in(played)
        played.per_chunk["weights_version"] = played.rows.pop("version")[first_items(played)]
        for table, chunks in self._algorithm.record(played).items():
            self.tables.add(table)
            self._replay.add(table, chunks, steps)
            steps = 0  # counted once, however many tables take them

    def close(self) -> None:
        self._send(self._chunker.drain())
        self._environments.close()
