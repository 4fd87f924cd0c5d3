"""An actor's environments of one agent, when they all step together."""

import numpy as np
import torch
from torch import nn

from actors.chunker import Chunker, EpisodeChunker, chunker_for
from actors.environments.batched import make_environments
from actors.environments.hindsight import Relabelling
from actors.environments.vector import Closing, Environments, last_row
from actors.seat_rollout import failed_episode
from actors.uneven_chunker import UnevenChunker, uneven_chunker_for
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.policy import Explore
from protocol.interfaces.tensor_policy import Acting
from protocol.messages import Episode, WeightsInfo
from protocol.settings import Section
from protocol.tables import Chunks
from protocol.transport.packing import Array


def relabelling_for(algorithm: Algorithm[Section]) -> Relabelling | None:
    return Relabelling(algorithm.hindsight, algorithm.cut) if algorithm.hindsight else None


class Rollout:
    """Steps a batch of environments of one agent with its policy, and collects their rows in `chunker`.

    It is the fast path beside `SeatRollout`: one seat acts at every step, so whole columns pass through unsorted.
    """

    def __init__(
        self, algorithm: Algorithm[Section], networks: nn.ModuleDict, explore: Explore, seed: np.random.SeedSequence
    ) -> None:
        run = algorithm.run
        self.environments = environments = make_environments(
            run, algorithm.task, len(explore.rank), run.actors.opening_moves, algorithm.info_keys
        )
        if isinstance(environments, Environments):
            environments.reset(seed, relabelling_for(algorithm))
        else:
            environments.reset(seed)
        self.chunker: Chunker | EpisodeChunker | UnevenChunker = chunker_for(algorithm.cut)
        self._policy = algorithm.policy(networks, explore)
        self._act = self._policy.act if isinstance(self._policy, Acting) else torch.inference_mode()(self._policy.act)
        self._settings = run.actors
        self._stateless = algorithm.stateless
        self._indexed = algorithm.task.indexed
        self._newest_row: dict[str, Array] = {}
        self._simulated = None
        if isinstance(environments, Environments) and environments.simulator:
            environments.simulator.stagger(environments.time_limit)
            self.chunker = uneven = uneven_chunker_for(algorithm.cut, algorithm.max_lag is not None)
            self._simulated = environments, uneven

    @property
    def relabelled(self) -> list[Chunks]:
        """What the last step has added by hindsight."""
        return self.environments.relabelled if isinstance(self.environments, Environments) else []

    def step(self, weights: WeightsInfo) -> list[Episode]:
        """Step every environment once, and return the results of the episodes that this ends."""
        environments = self.environments
        if isinstance(environments, Environments):
            environments.short_episodes = self._settings.cuts_episodes(weights)
        decision = self._act(environments.situation, weights.progress)
        columns = decision.columns | {"version": np.full(environments.count, weights.version)}
        self._newest_row = environments.step(decision.action)
        self.chunker.append(self._newest_row | columns)
        if self._simulated:
            simulator, chunker = self._simulated
            if (closing := simulator.closing) and len(closing.copies):
                chunker.append(closing.row | self._final_columns(closing, columns, weights.progress), closing.copies)
        return environments.episodes() + [failed_episode(*raised) for raised in environments.raised.values()]

    def truncate(self, weights: WeightsInfo) -> None:
        """End the episodes where they are, so that their newest steps have an observation to bootstrap from."""
        situation = self.environments.situation
        if situation.first.all():
            return
        row = last_row(self._newest_row, situation, self._indexed) | self._act(situation, weights.progress).columns
        self.chunker.append(row | {"version": np.full(self.environments.count, weights.version)})

    @torch.inference_mode()
    def _final_columns(self, closing: Closing, played: dict[str, Array], progress: float) -> dict[str, Array]:
        """The policy's columns at final observations on which it was never asked to act, such as their Q-values.

        A policy that keeps a state in its own way cannot be asked, so those of the step that was `played` stand in.
        """
        columns = {name: column.copy() for name, column in played.items()}
        if isinstance(self._policy, Acting):
            decision = self._policy.act_in(closing.copies, closing.situation.of(closing.copies), progress)
            for name, column in decision.columns.items():
                columns[name][closing.copies] = column
        elif self._stateless:
            columns |= self._policy.act(closing.situation, progress).columns
        return columns
