"""An actor's work on an environment with several agents: self-play, and games against a pool of past policies."""

from itertools import islice

import numpy as np
import torch

from actors.environments.info_columns import MAX_STATISTICS
from actors.environments.multi_agent.seats import Consequences, Seats
from actors.reservation import Reservation
from actors.seat_chunker import SeatChunker
from actors.task_runner import Runner
from actors.weights import WeightsClient
from protocol.algorithm import Explore
from protocol.messages import Episode
from protocol.multi_agent import MultiAgent, column_of
from protocol.tables import Chunks
from protocol.transport.client import ReplayClient
from protocol.transport.packing import Array

LEARNER = 0  # among a policy's players. Member i of its pool is player i + 1


class SeatRunner(Runner):
    """Records the seats that the newest weights play, each with the pool's member that it faced, or -1, as `opponent`.

    In a game against the pool, one member plays a random half of the seats. All such games that begin during one unroll
    get the same member, which keeps the forward passes few.
    """

    def __init__(
        self,
        algorithm: MultiAgent,
        weights: WeightsClient,
        replay: ReplayClient,
        reservation: Reservation | None,
        ranks: Array,
        seeds: list[np.random.SeedSequence],
    ) -> None:
        super().__init__(algorithm, "", weights, replay, reservation, ranks)
        count = self.count
        environment_seed, exploration_seed = seeds
        self._seats = Seats(algorithm.run.env, algorithm.tasks, count)
        self._seats.reset(environment_seed)
        self._random = np.random.default_rng(exploration_seed)
        lineup = algorithm.policy(weights.networks, Explore(self._random, ranks))
        self._pools = algorithm.pools(weights.networks)
        self._players = {name: [policy] for name, policy in lineup.items()}
        for name, pool in self._pools.items():
            self._players[name] += pool.policies
        self._chunkers = {
            name: SeatChunker(algorithm.fields_of(name), count, own.seats, algorithm.cut.length)
            for name, own in self._seats.policies.items()
        }
        self._player_of_seat = np.full((count, len(self._seats.agents)), LEARNER)
        self._members: dict[str, int] = {}  # by policy: the member that it faces in this unroll's new games
        self._version: int | None = None  # of the weights that began this unroll

    def play(self) -> None:
        """Step every environment once, and send an unroll of each as soon as one seat has filled its own."""
        if self._version is None:
            self._begin_unroll()
        for name in self._seats.views:
            self._act(name)
        consequences = self._seats.step()
        raised = [index for index, game in consequences.finished.items() if game.error]
        for name, chunker in self._chunkers.items():
            chunker.credit(consequences.rewards)
            if raised:
                chunker.abandon_games(raised)
            if final := consequences.truncated.get(name):
                chunker.truncate(final.copies, final.seats, self._seats.policies[name].stored(final.situation))
            if consequences.finished:
                chunker.end_games(list(consequences.finished))
        if consequences.finished:
            self._report(consequences)
            self._seat_players(list(consequences.finished))
        self._steps += 1
        if any(chunker.full for chunker in self._chunkers.values()):
            self._send(self._take())
            if self._reservation:
                self._reservation.renew()
        elif self._steps % self._algorithm.run.actors.reload_every == 0:
            self._replay.refresh()

    def _begin_unroll(self) -> None:
        self._version = self._weights.info.version
        for name, pool in self._pools.items():
            chances = pool.weights().astype(np.float64)
            self._members[name] = int(self._random.choice(len(chances), p=chances / chances.sum()))

    def _act(self, name: str) -> None:
        with torch.inference_mode():
            choices = self._seats.choose(name, self._players[name], self._player_of_seat, self._weights.info.progress)
        for player, views, decision in choices:
            if player != LEARNER:
                continue
            row = self._seats.policies[name].stored(views.situation) | decision.columns
            row |= {"action": decision.action, "opponent": self._player_of_seat[views.copies].max(1) - 1}
            if views.situation.legal is not None:
                row["legal"] = views.situation.legal
            self._chunkers[name].act(views.copies, views.seats, row)

    def _report(self, consequences: Consequences) -> None:
        """Report the games of self-play: the agents' mean return, with several policies each one's, and statistics.

        Any game in which the environment raised is reported as such.
        """
        games = []
        for index, game in consequences.finished.items():
            if game.error:
                self._note_error(float(game.returns.mean()), game.length, game.error)
            elif not self._player_of_seat[index].any():
                games.append(game)
        if not games:
            return
        returns = np.array([game.returns for game in games])
        by_policy = {}
        if len(self._chunkers) > 1:
            by_policy = {f"{name}/return": returns[:, own.seats].mean(1) for name, own in self._seats.policies.items()}
        for index, (game, score) in enumerate(zip(games, returns.mean(1).tolist(), strict=True)):
            statistics = {key: float(values[index]) for key, values in by_policy.items()}
            statistics |= {key: value for key, value in game.statistics.items() if key not in by_policy}
            self._episodes.append(Episode(score, game.length, dict(islice(statistics.items(), MAX_STATISTICS))))

    def _seat_players(self, copies: list[int]) -> None:
        """Decide who plays each seat of the games that have just begun in these environments."""
        if not self._pools:
            return
        self._player_of_seat[copies] = LEARNER
        share = next(iter(self._pools.values())).share
        for index in np.compress(self._random.random(len(copies)) < share, copies):
            seats = self._random.permutation(len(self._seats.agents))
            member = self._members[self._seats.policy_of_seat[seats[-1]]]
            self._player_of_seat[index, seats[: len(seats) // 2]] = member + 1

    def _take(self) -> Chunks:
        count = self._seats.count
        width = self._algorithm.cut.length + 1
        rows = {"version": np.full(count * width, self._version)}
        for name, chunker in self._chunkers.items():
            for field, column in chunker.take().items():
                rows[column_of(field, name)] = np.ascontiguousarray(column).reshape(-1, *column.shape[2:])
        self._version = None
        return Chunks(rows, np.full(count, width), np.tile(np.arange(width) == 0, count))

    def close(self) -> None:
        self._send(None)
        self._seats.close()
