"""An actor's work on one task: it steps the environments with the policy, and sends their rows to replay."""

import math

import numpy as np

from actors.environments.side_by_side.choice import processes_for
from actors.paced_rollout import PacedRollout
from actors.reanalyse import Reanalyser
from actors.reservation import Reservation
from actors.rollout import Rollout
from actors.seat_rollout import SeatRollout
from actors.sender import Sender
from actors.stint import Stint
from actors.weights import WeightsClient
from protocol.compiling.compiled import Compiler
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.policy import Explore
from protocol.messages import Episode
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


class Runner:
    """Plays a group of environments, and sends their rows and results to replay.

    `multitask` says whether the run has other tasks too. `ranks` has each environment's `exploration_ranks`.
    In a `repeatable` run, timing decides nothing.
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
        repeatable: bool = True,
    ) -> None:
        self.count = len(ranks)
        self.sender = Sender(algorithm, multitask, replay)
        self._algorithm = algorithm
        self._repeatable = repeatable
        self._weights = weights
        self._replay = replay
        self._episodes: list[Episode] = []
        self._steps = 0
        self._check_every = steps_between_checks(algorithm)
        self._reservation = reservation
        self._group = reservation.join(self.count) if reservation else 0
        self._seed, exploration_seed = seed.spawn(2)
        self._explore = Explore(np.random.default_rng(exploration_seed), ranks, compiler)
        self.open()
        reanalysis = algorithm.reanalysis(weights.networks, self._explore)
        self.reanalyser = Reanalyser(reanalysis, replay, defer=multitask) if reanalysis else None

    def open(self) -> None:
        """Build or borrow the environments, and begin an episode in each. It may be called again after `close`."""
        algorithm = self._algorithm
        arguments = (algorithm, self._weights.networks, self._explore, self._seed)
        self._seed = self._seed.spawn(1)[0]
        self.processes = processes_for(algorithm, self.count, self._repeatable, algorithm.info_keys)
        self._rollout: Rollout | PacedRollout | SeatRollout
        if algorithm.task.agents:
            self._rollout = SeatRollout(*arguments, self.processes)
        else:
            self._rollout = PacedRollout(*arguments, self.processes) if self.processes else Rollout(*arguments)
        self.stint = Stint(self.count, algorithm.cut.unroll, getattr(self._rollout.environments, "time_limit", None))
        self._is_open = True

    @property
    def awaits_room(self) -> bool:
        """Whether `max_lag` keeps it from starting its next unrolls."""
        return self._reservation is not None and not self._reservation.granted(self._group)

    def play(self) -> int:
        """Step every environment that is ready, and send any chunks that this completes. Returns the steps made."""
        ended = self._rollout.step(self._weights.info)
        steps = self.processes.received if self.processes else self.count
        if not steps:
            return 0
        self._episodes += ended
        if self.reanalyser:
            self.reanalyser.played(steps)
        self._steps += 1
        if self._algorithm.hindsight and not isinstance(self._rollout, SeatRollout):
            for chunks in self._rollout.relabelled:
                self.sender.add_relabelled(chunks, self._weights.info.version)
        chunker = self._rollout.chunker
        self.stint.add(len(ended), chunker.full)
        if not chunker.full and self._steps % self._check_every == 0:
            self._replay.refresh()
        while chunker.full:
            self._send(chunker.take())
        return steps

    def _send(self, played: Chunks | None) -> None:
        """Send these chunks, if any, and the results of the episodes that have ended since the last call."""
        if played is not None:
            self.sender.add(self._reservation.admitted(played) if self._reservation else played)
        self.sender.add_results(self._episodes)
        self._episodes = []
        if played is not None and self._reservation:
            self._reservation.renew()

    def close(self) -> None:
        """Send all steps that can be learned from, and close the environments."""
        if self._is_open:
            self._is_open = False
            chunker = self._rollout.chunker
            # A whole episode needs its outcome, and a synchronous batch has no room for an unroll without a grant.
            if not self._algorithm.cut.whole and not (self._algorithm.max_lag == 0 and self.awaits_room):
                self._rollout.truncate(self._weights.info)
            while chunker.full:
                self._send(chunker.take())
            self._send(chunker.drain())
            self._rollout.environments.close()
