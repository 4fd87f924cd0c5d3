"""An actor's work on one task: its environments, its policy and its rows on their way to replay."""

import math

import numpy as np
import torch

from actors.cutter import cutter_for
from actors.environments.factory import make_environments
from actors.revising import Revising
from actors.weights import Follower
from protocol.algorithm import Algorithm, Explore
from protocol.client import ReplayClient
from protocol.messages import Episode
from protocol.packing import Array
from protocol.settings import Section
from protocol.tables import Chunks

GOLDEN = (math.sqrt(5) - 1) / 2


def ranks(slot: int, environments: int) -> Array:
    """Evenly spread over [0, 1), and shifted for each slot so that actors fill each other's gaps."""
    return (np.arange(environments) + slot * GOLDEN % 1) / environments


def first_items(chunks: Chunks) -> Array:
    """[chunks]: the row of each one's oldest item."""
    assert chunks.lengths is not None and chunks.item is not None
    items = np.flatnonzero(chunks.item)
    return np.asarray(items[items.searchsorted(chunks.lengths.cumsum() - chunks.lengths)])


class Lane:
    """`task` names it among several, and is otherwise empty."""

    def __init__(
        self,
        task: str,
        algorithm: Algorithm[Section],
        weights: Follower,
        replay: ReplayClient,
        slot: int,
        seeds: list[np.random.SeedSequence],
    ) -> None:
        run, (games, exploration) = algorithm.run, seeds
        self.tables: set[str] = set()  # those that it feeds. One that the learner feeds must not hold it up
        self._task, self._algorithm, self._weights, self._replay = task, algorithm, weights, replay
        self._environments = make_environments(
            run, algorithm.task, run.actors.environments, run.actors.opening_moves, algorithm.noted
        )
        self._environments.reset(games)
        explore = Explore(np.random.default_rng(exploration), ranks(slot, run.actors.environments))
        self._policy = algorithm.policy(weights.networks, explore)
        revision = algorithm.revision(weights.networks, explore)
        self.revising = Revising(revision, replay) if revision else None
        self._cutter = cutter_for(algorithm.cut)
        self._episodes: list[Episode] = []
        self._steps = 0

    def play(self) -> None:
        with torch.inference_mode():
            decision = self._policy.act(self._environments.situation, self._weights.info.progress)
        version = np.full(self._environments.count, self._weights.info.version)
        self._cutter.append(self._environments.step(decision.action) | decision.columns | {"version": version})
        self._episodes += self._environments.episodes()
        if self.revising:
            self.revising.played(self._environments.count)
        self._steps += 1
        if not self._cutter.full and self._steps % self._algorithm.run.actors.reload_every == 0:
            self._replay.refresh()
        while self._cutter.full:
            self._send(self._cutter.take())

    def _send(self, played: Chunks | None) -> None:
        if played is not None:
            steps = self._algorithm.cut.steps_in(played)
            played.per_chunk["weights_version"] = played.rows.pop("version")[first_items(played)]
            for table, chunks in self._algorithm.record(played).items():
                self.tables.add(table)
                self._replay.add(table, chunks, steps)
                steps = 0  # counted once, however many tables take them
        if self._episodes:
            self._replay.add_results(self._episodes, self._task)
        self._episodes = []

    def close(self) -> None:
        self._send(self._cutter.drain())
        self._environments.close()
