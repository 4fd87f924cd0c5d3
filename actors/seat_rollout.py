"""An actor's games with several agents: self-play, and games against a pool of past policies."""

from itertools import islice

import numpy as np
import torch
from torch import nn

from actors.environments.info_columns import MAX_STATISTICS
from actors.environments.multi_agent.seats import Consequences, Seats
from actors.environments.side_by_side.processes import Processes
from actors.environments.side_by_side.several_agents import SeatsApart
from actors.seat_chunker import SeatChunker
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.members import member_tasks, pools, seat_fields
from protocol.interfaces.policy import Explore
from protocol.interfaces.task_names import column_of
from protocol.interfaces.tensor_policy import STATE
from protocol.messages import Episode, WeightsInfo
from protocol.settings import Section
from protocol.tables import Chunks

LEARNER = 0  # among a policy's players. Opponent i of its pool is player i + 1


def failed_episode(score: float, length: int, error: str) -> Episode:
    """The result of an episode that ended because the environment raised."""
    return Episode(score, length, error=error.encode("ascii", "replace")[:256].decode())


class TeamChunker(dict[str, SeatChunker]):
    """The chunker of each policy. Together they give one unroll of each environment, with all its seats."""

    version: int | None = None  # of the weights that began the current unrolls

    @property
    def full(self) -> bool:
        return any(chunker.full for chunker in self.values())

    def take(self) -> Chunks:
        rows, per_chunk = {}, {}
        for name, chunker in self.items():
            columns = chunker.take()
            if STATE in columns:
                per_chunk[column_of(STATE, name)] = columns.pop(STATE)[:, 0].copy()
            for field, column in columns.items():
                count, width, *shape = column.shape
                rows[column_of(field, name)] = np.ascontiguousarray(column).reshape(count * width, *shape)
        rows["version"] = np.full(count * width, self.version)
        self.version = None
        return Chunks(rows, np.full(count, width), np.tile(np.arange(width) == 0, count), per_chunk=per_chunk)

    def drain(self) -> Chunks | None:
        return None if self.version is None else self.take()


class SeatRollout:
    """Records the seats that the newest weights play, each with the past policy that it faced, or -1, as `opponent`.

    In a game against the pool, one past policy plays a random half of the seats. All such games that begin during one
    unroll get the same one, which keeps the forward passes few. With `processes`, each game goes at its own pace.
    """

    def __init__(
        self,
        algorithm: Algorithm[Section],
        networks: nn.ModuleDict,
        explore: Explore,
        seed: np.random.SeedSequence,
        processes: Processes | None = None,
    ) -> None:
        count = len(explore.rank)
        settings, tasks = algorithm.run.env, member_tasks(algorithm)
        seats = SeatsApart(settings, tasks, processes) if processes else Seats(settings, tasks, count)
        self.environments = seats
        seats.reset(seed)
        self._random = explore.random
        self._players = {name: [member.policy(networks, explore)] for name, member in algorithm.members.items()}
        self._pools = pools(algorithm, networks)
        for name, pool in self._pools.items():
            self._players[name] += pool.policies
        self.chunker = TeamChunker()
        for name, member in algorithm.members.items():
            self.chunker[name] = SeatChunker(seat_fields(member), count, seats.policies[name].seats, member.cut.length)
        self._player_of_seat = np.full((count, len(seats.agents)), LEARNER)
        self._opponents: dict[str, int] = {}  # by policy: which of its pool plays in this unroll's new games

    def step(self, weights: WeightsInfo) -> list[Episode]:
        """Step every environment that is ready, and return the results of the games that this ends."""
        self._choose(weights)
        consequences = self.environments.step()
        raised = [index for index, game in consequences.finished.items() if game.error]
        for name, chunker in self.chunker.items():
            chunker.credit(consequences.rewards)
            if raised:
                chunker.abandon_games(raised)
            if final := consequences.truncated.get(name):
                chunker.truncate(final.copies, final.seats, self.environments.policies[name].stored(final.situation))
            if consequences.finished:
                chunker.end_games(list(consequences.finished))
        if not consequences.finished:
            return []
        results = self._results(consequences)
        self._seat_players(list(consequences.finished))
        return results

    def truncate(self, weights: WeightsInfo) -> None:
        """Open the rows of the seats on turn, which give those seats' newest steps an observation to bootstrap from."""
        if self.environments.lengths.any():
            self._choose(weights)

    def _choose(self, weights: WeightsInfo) -> None:
        if self.chunker.version is None:
            self.chunker.version = weights.version
            self._draw_opponents()
        for name in self.environments.views:
            self._act(name, weights.progress)

    def _draw_opponents(self) -> None:
        for name, pool in self._pools.items():
            chances = pool.weights().astype(np.float64)
            self._opponents[name] = int(self._random.choice(len(chances), p=chances / chances.sum()))

    def _act(self, name: str, progress: float) -> None:
        with torch.inference_mode():
            choices = self.environments.choose(name, self._players[name], self._player_of_seat, progress)
        for player, views, decision in choices:
            if player != LEARNER:
                continue
            row = self.environments.policies[name].stored(views.situation) | decision.columns
            row |= {"action": decision.action, "opponent": self._player_of_seat[views.copies].max(1) - 1}
            if views.situation.legal is not None:
                row["legal"] = views.situation.legal
            self.chunker[name].act(views.copies, views.seats, row)

    def _results(self, consequences: Consequences) -> list[Episode]:
        """For each game of self-play: the agents' mean return, with several policies each one's, and statistics.

        Any game in which the environment raised is reported as such.
        """
        policies = self.environments.policies
        results = []
        for index, game in consequences.finished.items():
            score = float(game.returns.mean())
            if game.error:
                results.append(failed_episode(score, game.length, game.error))
            elif not self._player_of_seat[index].any():
                statistics = {}
                if len(policies) > 1:
                    for name, own in policies.items():
                        statistics[f"{name}/return"] = float(game.returns[own.seats].mean())
                statistics |= {key: value for key, value in game.statistics.items() if key not in statistics}
                results.append(Episode(score, game.length, dict(islice(statistics.items(), MAX_STATISTICS))))
        return results

    def _seat_players(self, copies: list[int]) -> None:
        """Decide who plays each seat of the games that have just begun in these environments."""
        if not self._pools:
            return
        self._player_of_seat[copies] = LEARNER
        share = next(iter(self._pools.values())).share
        for index in np.compress(self._random.random(len(copies)) < share, copies):
            seats = self._random.permutation(len(self.environments.agents))
            opponent = self._opponents[self.environments.policy_of_seat[seats[-1]]]
            self._player_of_seat[index, seats[: len(seats) // 2]] = opponent + 1
