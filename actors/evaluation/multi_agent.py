"""Evaluates policies for several agents: in self-play, against random play and the pool, and by exploitability."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from torch import nn

from actors.environments.multi_agent.seats import RandomPolicy, Seats
from actors.evaluation.elo import ratings
from actors.evaluation.episodes import OTHER_RESULT_KEYS, copies_for, summarise
from actors.evaluation.match import Tally
from actors.evaluation.scorers import EvalResult, Scorer, Work, beats_best
from actors.evaluation.seat_games import SeatGames
from protocol.algorithm import Policy
from protocol.errors import InputError
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.metrics import format_score, prefix_collisions
from protocol.meters import Heartbeat, mean_statistics
from protocol.multi_agent import Lineup, MultiAgent
from protocol.role import RoleContext
from protocol.transport.packing import Array

if TYPE_CHECKING:
    from actors.evaluation.exploitability import Exploitability
    from actors.evaluation.modes import LoadRun

OPPONENTS = {"random": "random play", "pool": "the pool", "opponent": "the other run"}  # by the prefix of their keys
SHOWN_AGENTS = 6


class SeveralAgents:
    """The evaluation mode of an environment with several agents, which is also its scorer."""

    def __init__(self, algorithm: MultiAgent, networks: nn.ModuleDict) -> None:
        self._algorithm = algorithm
        self._run = algorithm.run
        self._lineup = algorithm.policy(networks, None)
        self._pools = algorithm.pools(networks)
        self._seats: Seats | None = None  # reused between evaluations
        self._exploitability: Exploitability | None = None
        self._may_be_small = self._run.env.name.startswith("openspiel:")  # until the game's tree has been tried
        self._heartbeat: Heartbeat | None = None

    def scorer(self, role_context: RoleContext, seed: np.random.SeedSequence, heartbeat: Heartbeat) -> Scorer:
        self._seed = seed
        self._heartbeat = heartbeat
        return self

    def assess(self, updates: int, episodes: int, best: Checkpoint | None) -> Work[EvalResult]:
        values = yield from self._measure(episodes, self._seed.spawn(1)[0], None)
        score = values["self_play_score"]
        is_exact = "exploitability" in values and score == -values["exploitability"]
        against_random = score != values["mean_return"]

        def rematch(earlier: int | None, episodes: int, seed: int) -> Work[Array]:
            assert self._seats
            seats, seeds = self._seats, np.random.SeedSequence(seed)
            opponents = self._opponents(seats, np.random.default_rng(seed), None)["random"] if against_random else {}
            seating = _seating(seats, episodes, 1) * against_random
            games = yield from self._play(seats, opponents, seating, seeds)
            return np.asarray(games.returns.mean(1, where=seating == 0))

        return EvalResult(
            score, beats_best(score, best), values, describe(values), rematch=None if is_exact else rematch
        )

    def evaluate(
        self, episodes: int, seed: np.random.SeedSequence, against: str | None, load_run: "LoadRun"
    ) -> dict[str, Any]:
        other = self._other_run(against, load_run) if against else None
        with closing(self):
            work = self._measure(episodes, seed, other)
            while True:
                try:
                    next(work)
                except StopIteration as end:
                    return dict(end.value)

    def _other_run(self, path: str, load_run: "LoadRun") -> Lineup:
        if path.startswith(("mcts:", "gtp:")):
            raise InputError(f"--against takes another run here, as {self._run.env.name} was learned without its rules")
        task, lineup = load_run(path)
        own = self._algorithm.task
        alike = (task.name, task.agents, task.row_fields()) == (own.name, own.agents, own.row_fields())
        if not (alike and isinstance(lineup, Lineup) and lineup.keys() == self._lineup.keys()):
            raise InputError(f"{path} plays another game, or has other policies: it learned {task.name}")
        return lineup

    def _measure(self, episodes: int, seed: np.random.SeedSequence, other: Lineup | None) -> Work[dict[str, float]]:
        count = copies_for(self._run, episodes)
        if self._seats is None or self._seats.count < count:
            self.close()
            self._seats = Seats(self._run.env, self._algorithm.tasks, count)
        seats = self._seats
        games = yield from self._play(seats, {}, np.zeros((episodes, len(seats.agents)), np.int64), seed)
        values = summarise(games.returns.mean(1).tolist(), games.lengths.tolist(), games.cut_off)
        for agent, mean in zip(seats.agents, games.returns.mean(0).tolist(), strict=True):
            values[f"return/{agent}"] = mean
        statistics = mean_statistics(games.statistics)
        values["errors"] = len(games.errors)
        totals = [games.totals()]
        for kind, opponents in self._opponents(seats, np.random.default_rng(seed), other).items():
            seating = _seating(seats, episodes, len(next(iter(opponents.values()))))
            games = yield from self._play(seats, opponents, seating, seed)
            values |= {f"{kind}/{key}": value for key, value in _results(seats, games.returns, seating == 0).items()}
            values["errors"] += len(games.errors)
            totals.append(games.totals())
        values |= self._exact_measures(seats)
        # Self-play's return says nothing where the agents only divide a fixed sum.
        sums = np.concatenate(totals)
        constant_sum = "random/return" in values and len(sums) > 0 and np.ptp(sums) < 1e-6
        values["self_play_score"] = values["random/return" if constant_sum else "mean_return"]
        if "exploitability" in values and (constant_sum or len(seats.agents) == 1):
            values["self_play_score"] = -values["exploitability"]
        taken = {*values, *OTHER_RESULT_KEYS, "exploitability", *(f"{kind}/return" for kind in OPPONENTS)}
        return prefix_collisions(statistics, taken, "statistics/") | values

    def _opponents(
        self, seats: Seats, random: np.random.Generator, other: Lineup | None
    ) -> dict[str, Mapping[str, Sequence[Policy]]]:
        """For each kind of opponent, its players of each policy's seats."""
        opponents: dict[str, Mapping[str, Sequence[Policy]]] = {}
        if len(seats.agents) > 1:
            opponents["random"] = {name: [RandomPolicy(own, random)] for name, own in seats.policies.items()}
        if self._pools:
            opponents["pool"] = {name: pool.policies for name, pool in self._pools.items()}
        if other:
            if len(seats.agents) == 1:
                raise InputError(f"--against is for games of several players, and the run learned {self._run.env.name}")
            opponents["opponent"] = {name: [policy] for name, policy in other.items()}
        return opponents

    def _play(
        self, seats: Seats, opponents: Mapping[str, Sequence[Policy]], seating: Array, seed: np.random.SeedSequence
    ) -> Work[SeatGames]:
        players = {name: [policy, *opponents.get(name, ())] for name, policy in self._lineup.items()}
        games = SeatGames(seats, players, seating, self._run.evaluation.step_limit())
        yield from games.play(seed.spawn(1)[0])
        if self._heartbeat:
            self._heartbeat.work += int(games.lengths.sum())
        return games

    def _exact_measures(self, seats: Seats) -> dict[str, float]:
        if self._may_be_small:
            from actors.evaluation.exploitability import Exploitability

            self._may_be_small = False
            if all(hasattr(policy, "predict") for policy in self._lineup.values()):
                self._exploitability = Exploitability.of(cast(Any, seats.envs[0]))
        return self._exploitability.measure(seats, self._lineup) if self._exploitability else {}

    def close(self) -> None:
        seats, self._seats = self._seats, None
        if seats:
            seats.close()


def _seating(seats: Seats, games: int, opponents: int) -> Array:
    """[games, agents]: 0 where the evaluated weights play, and elsewhere an opponent, counted from 1.

    They take each policy's seats in turn, or with one policy each seat in turn. Every opponent meets every such side.
    """
    sides = [own.seats for own in seats.policies.values()]
    if len(sides) == 1:
        sides = list(sides[0][:, None])
    seating = np.zeros((games, len(seats.agents)), np.int64)
    for game in range(games):
        seating[game] = 1 + game // len(sides) % opponents
        seating[game, sides[game % len(sides)]] = 0
    return seating


def _results(seats: Seats, returns: Array, ours: Array) -> dict[str, float]:
    """A side wins a game if its seats' mean return is above that of the others. returns, ours: [games, agents]."""
    own = returns.mean(1, where=ours)
    margin = (own - returns.mean(1, where=~ours)).round(9)
    tally = Tally(int((margin > 0).sum()), int((margin == 0).sum()), int((margin < 0).sum()))
    agent, opponent = ("run", 0), ("opponent", 0)
    elo, interval = ratings([(agent, opponent, tally)], anchor=opponent)[agent]
    results = {"return": float(own.mean()), "win_rate": tally.wins / tally.games, "elo": elo, "elo_interval": interval}
    for name, policy in seats.policies.items():
        played = ours[:, policy.seats[0]]
        if len(seats.policies) > 1 and played.any():
            results[f"return/{name}"] = float(own[played].mean())
    return results


def describe(values: Mapping[str, float]) -> str:
    """An evaluation's results in one line."""
    returns = [
        f"{key.removeprefix('return/')} {format_score(value)}"
        for key, value in values.items()
        if key.startswith("return/")
    ]
    parts = [f"mean return {format_score(values['mean_return'])} over {values['episodes']} episodes"]
    if values["cut_off"]:
        parts[0] += f", {values['cut_off']} cut off"
    if 1 < len(returns) <= SHOWN_AGENTS:
        parts[0] += f" ({', '.join(returns)})"
    for kind, label in OPPONENTS.items():
        if f"{kind}/return" in values:
            rating = f"{values[f'{kind}/elo']:+.0f} ± {values[f'{kind}/elo_interval']:.0f} Elo"
            won = f"{values[f'{kind}/win_rate']:.0%} won"
            parts.append(f"against {label}: return {format_score(values[f'{kind}/return'])}, {won}, {rating}")
    if values.get("errors"):
        parts.append(f"the environment raised in {values['errors']} games, which count as the worst")
    if "exploitability" in values:
        parts.insert(0, f"exploitability {values['exploitability']:.3g}")
    return "; ".join(parts)
