"""An actor's work on one task: it steps the environments with the policy, and sends their rows to replay."""

import math

import numpy as np
import torch
from torch import nn

from actors.chunker import chunker_for
from actors.environments.batched import make_environments
from actors.reanalyse import Reanalyser
from actors.reservation import Reservation
from actors.seat_rollout import SeatRollout, failed_episode
from actors.sender import Sender
from actors.weights import WeightsClient
from protocol.compiling.compiled import Compiler
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.policy import Explore
from protocol.messages import Episode, WeightsInfo
from protocol.settings import Section
from protocol.tables import Chunks
from protocol.transport.client import ReplayClient
from protocol.transport.packing import Array

GOLDEN_RATIO_STEP = (math.sqrt(5) - 1) / 2


def exploration_ranks(slot: int, environments: int) -> Array:
    """[environments]: each environment's position in [0, 1) on a scale of exploration, such as Ape-X's epsilons.

    The positions are evenly spaced, and shifted for each actor's slot so that actors fill each other's gaps.
    """
    return (np.arange(environments) + slot * GOLDEN_RATIO_STEP % 1) / environments


def steps_between_checks(algorithm: Algorithm[Section]) -> int:
    """How often an actor asks whether there are newer weights. The reply to each of its inserts tells it too."""
    if algorithm.task.game:  # a move costs a search, beside which the question is free
        return 1
    tables = algorithm.tables().values()
    on_policy = any(spec.order in ("queue", "sweep") for spec in tables)
    paced = any(spec.samples_per_insert for spec in tables)
    # Lag matters where each row is learned from while it is new, and grows fast where the learner never waits.
    if algorithm.max_lag is None and (on_policy or not paced):
        return 4
    return 25


class Rollout:
    """Steps a batch of environments of one agent with its policy, and collects their rows in `chunker`.

    It is the fast path beside `SeatRollout`: one seat acts at every step, so whole columns pass through unsorted.
    """

    def __init__(
        self, algorithm: Algorithm[Section], networks: nn.ModuleDict, explore: Explore, seed: np.random.SeedSequence
    ) -> None:
        run = algorithm.run
        self.environments = make_environments(
            run, algorithm.task, len(explore.rank), run.actors.opening_moves, algorithm.info_keys
        )
        self.environments.reset(seed)
        self.chunker = chunker_for(algorithm.cut)
        self._policy = algorithm.policy(networks, explore)

    def step(self, weights: WeightsInfo) -> list[Episode]:
        """Step every environment once, and return the results of the episodes that this ends."""
        environments = self.environments
        with torch.inference_mode():
            decision = self._policy.act(environments.situation, weights.progress)
        version = np.full(environments.count, weights.version)
        self.chunker.append(environments.step(decision.action) | decision.columns | {"version": version})
        return environments.episodes() + [failed_episode(*raised) for raised in environments.raised.values()]


class Runner:
    """Plays a group of environments, and sends their rows and results to replay.

    `multitask` says whether the run has other tasks too. `ranks` has each environment's `exploration_ranks`.
    """

    def __init__(
        self,
        algorithm: Algorithm[Section],
        multitask: bool,
        weights: WeightsClient,
        replay: ReplayClient,
        reservation: Reservation | None,
        ranks: Array,
        seed: np.random.SeedSequence,
        compiler: Compiler | None = None,
    ) -> None:
        self.count = len(ranks)
        self.sender = Sender(algorithm, multitask, replay)
        self._weights = weights
        self._replay = replay
        self._episodes: list[Episode] = []
        self._steps = 0
        self._check_every = steps_between_checks(algorithm)
        self._reservation = reservation
        self._group = reservation.join(self.count) if reservation else 0
        environment_seed, exploration_seed = seed.spawn(2)
        explore = Explore(np.random.default_rng(exploration_seed), ranks, compiler)
        rollout = SeatRollout if algorithm.task.agents else Rollout
        self._rollout = rollout(algorithm, weights.networks, explore, environment_seed)
        reanalysis = algorithm.reanalysis(weights.networks, explore)
        self.reanalyser = Reanalyser(reanalysis, replay, defer=multitask) if reanalysis else None

    @property
    def awaits_room(self) -> bool:
        """Whether `max_lag` keeps it from starting its next unrolls."""
        return self._reservation is not None and not self._reservation.granted(self._group)

    def play(self) -> None:
        """Step every environment once, and send any chunks that this completes."""
        self._episodes += self._rollout.step(self._weights.info)
        if self.reanalyser:
            self.reanalyser.played(self.count)
        self._steps += 1
        chunker = self._rollout.chunker
        if not chunker.full and self._steps % self._check_every == 0:
            self._replay.refresh()
        while chunker.full:
            self._send(chunker.take())
            if self._reservation:
                self._reservation.renew()

    def _send(self, played: Chunks | None) -> None:
        """Send these chunks, if any, and the results of the episodes that have ended since the last call."""
        if played is not None:
            self.sender.add(self._reservation.admitted(played) if self._reservation else played)
        self.sender.add_results(self._episodes)
        self._episodes = []

    def close(self) -> None:
        self._send(self._rollout.chunker.drain())
        self._rollout.environments.close()
