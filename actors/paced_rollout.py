"""An actor's environments of one agent, when each steps at its own pace in a process of its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from actors.environments.side_by_side import one_agent
from actors.environments.side_by_side.processes import Processes
from actors.environments.vector import last_row
from actors.paced_chunker import PacedChunker, PacedUnrolls
from actors.rollout import relabelling_for
from actors.seat_rollout import failed_episode
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.policy import Decision, Explore
from protocol.interfaces.task import Situation
from protocol.interfaces.tensor_policy import Acting
from protocol.messages import Episode, WeightsInfo
from protocol.settings import Section
from protocol.tables import Chunks
from protocol.transport.packing import Array


class PacedRollout:
    """Acts in the environments that have answered, as one batch, and leaves the others to finish their steps."""

    def __init__(
        self,
        algorithm: Algorithm[Section],
        networks: nn.ModuleDict,
        explore: Explore,
        seed: np.random.SeedSequence,
        processes: Processes,
    ) -> None:
        count = len(explore.rank)
        self._policy = algorithm.policy(networks, explore)
        # Any other policy keeps its state in a way of its own, so each environment gets its own instance.
        if not isinstance(self._policy, Acting):
            self._policies = [algorithm.policy(networks, replace(explore, rank=rank)) for rank in explore.rank[:, None]]
        chunker = PacedChunker if algorithm.max_lag is None else PacedUnrolls
        self.chunker = chunker(algorithm.cut, count)
        self.environments = processes
        for index in range(count):
            self.environments.send(index, one_agent.reset, one_agent.CopySeed(seed, index), relabelling_for(algorithm))
        self.relabelled: list[Chunks] = []  # what the last step has added by hindsight
        self._settings = algorithm.run.actors
        self._indexed = algorithm.task.indexed
        self._newest: dict[int, one_agent.Arrival] = {}
        self._waiting: dict[int, Situation] = {}  # for an action
        self._columns: dict[int, dict[str, Array]] = {}  # the policy's part of each step that is under way

    def step(self, weights: WeightsInfo) -> list[Episode]:
        """Begin a step in each environment that waits for one. Returns the results of the episodes that have ended."""
        for index, action in self._choose(weights).items():
            self.environments.send(index, one_agent.step, action, self._settings.cuts_episodes(weights))
        arrivals: dict[int, one_agent.Arrival] = self.environments.receive()
        self._newest |= arrivals
        self._waiting = {index: arrival.situation for index, arrival in arrivals.items()}
        self.relabelled = [chunks for arrival in arrivals.values() for chunks in arrival.relabelled]
        episodes = []
        for index, arrival in arrivals.items():
            if arrival.row:
                self.chunker.append(index, arrival.row | self._columns[index])
            episodes += arrival.episodes + [failed_episode(*raised) for raised in arrival.raised.values()]
        return episodes

    def truncate(self, weights: WeightsInfo) -> None:
        """As `Rollout.truncate`. It does not wait for the steps that are under way."""
        self._choose(weights)
        for index, arrival in self._newest.items():
            if arrival.row and not arrival.situation.first[0]:
                row = last_row(arrival.row, arrival.situation, self._indexed)
                self.chunker.append(index, row | self._columns[index])

    def _choose(self, weights: WeightsInfo) -> dict[int, Array]:
        """The action of each environment that waits for one."""
        if isinstance(self.chunker, PacedUnrolls) and self.chunker.version is None:
            self.chunker.version = weights.version
        decisions = dict(zip(self._waiting, self._decide(weights.progress), strict=True)) if self._waiting else {}
        for index, decision in decisions.items():
            self._columns[index] = decision.columns | {"version": np.full(1, weights.version)}
        return {index: decision.action for index, decision in decisions.items()}

    @torch.inference_mode()
    def _decide(self, progress: float) -> Sequence[Decision]:
        """A decision for each waiting environment."""
        if not isinstance(self._policy, Acting):
            return [self._policies[index].act(situation, progress) for index, situation in self._waiting.items()]
        situation = one_agent.concatenated(list(self._waiting.values()))
        batch = self._policy.act_in(np.array(list(self._waiting)), situation, progress)
        return [
            Decision(batch.action[row, None], {name: column[row, None] for name, column in batch.columns.items()})
            for row in range(len(batch.action))
        ]
