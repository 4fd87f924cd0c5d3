"""Evaluates policies for several agents: in self-play, against random play and the pool, and by exploitability."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image
from torch import nn

from actors.environments.info_columns import SUCCESS
from actors.environments.multi_agent.making import openspiel_env
from actors.environments.multi_agent.seats import RandomPolicy, Seats
from actors.environments.registry import takes_render_mode
from actors.environments.side_by_side.processes import Calls
from actors.environments.side_by_side.several_agents import SeatsApart
from actors.evaluation import pictures
from actors.evaluation.elo import match_rating
from actors.evaluation.play import Arena, Ending, Results, Work, alone, finish, play
from actors.evaluation.scoring import (
    EvalResult,
    KeptArena,
    LoadRun,
    Mode,
    Scorer,
    ScorerContext,
    Seed,
    beats_best,
    chosen_score,
    score_remark,
    with_statistics,
)
from actors.evaluation.video import Film, Recording, hide_pygame, rendering
from protocol.errors import InputError
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.metrics import CHOSEN_SCORE, format_score
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.members import member_tasks, pools
from protocol.interfaces.policy import Explore, Policy
from protocol.process.meters import Heartbeat
from protocol.settings import EnvSettings, Section
from protocol.transport.packing import Array

if TYPE_CHECKING:
    from actors.evaluation.exploitability import Exploitability

Lineup = Mapping[str, Policy]  # a player: one `Policy` for each policy's name
OPPONENTS = {"random": "random play", "pool": "the pool", "opponent": "the other run"}  # by the prefix of their keys
SHOWN_AGENTS = 6


class SeatGames(Arena[Lineup]):
    """Environments with several agents: `count` of them here, or the one of a `lane`."""

    def __init__(
        self, algorithm: Algorithm[Section], settings: EnvSettings, count: int, lane: Calls | None = None
    ) -> None:
        self.count = count
        self.limit = algorithm.run.evaluation.step_limit()
        tasks = member_tasks(algorithm)
        self.seats = SeatsApart(settings, tasks, lane) if lane else Seats(settings, tasks, count)

    def reset(self, seed: Seed) -> None:
        self.seats.reset(seed)

    def choose(self, players: Sequence[Lineup], seating: Array, playing: Array, random: np.random.Generator) -> None:
        for name in self.seats.views:
            self.seats.choose(name, [lineup[name] for lineup in players], seating, 1.0)

    def step(self) -> dict[int, Ending]:
        ended = self.seats.step().finished.items()
        self.returns, self.lengths = self.seats.returns, self.seats.lengths
        return {index: Ending(one.returns.tolist(), one.length, one.statistics, one.error) for index, one in ended}

    def close(self) -> None:
        self.seats.close()


class SeveralAgents(Mode):
    """The mode of an environment that is learned in self-play, without its rules."""

    always_samples = True

    def __init__(self, algorithm: Algorithm[Section], networks: nn.ModuleDict) -> None:
        super().__init__(algorithm, networks)
        self._lineup = lineup_of(algorithm, networks)
        own = pools(algorithm, networks)
        versions = zip(*(pool.policies for pool in own.values()), strict=True)
        self._pool = [dict(zip(own, version, strict=True)) for version in versions]
        build = partial(SeatGames, algorithm, self.run.env)
        self._kept = KeptArena(algorithm, build, partial(build, 1))
        self._heartbeat: Heartbeat | None = None

    def scorer(self, context: ScorerContext) -> Scorer:
        self._heartbeat = context.heartbeat
        self._kept.repeatable = context.role.repeatable
        return partial(self._assess, context.seed)

    def _assess(self, seed: Seed, updates: int, episodes: int, best: Checkpoint | None) -> Work[EvalResult]:
        values = yield from self._measure(episodes, seed.spawn(1)[0], None)
        score, settings = values["self_play_score"], self.run.evaluation
        is_exact = "exploitability" in values and score == -values["exploitability"]
        against_random = score != values["mean_return"] and CHOSEN_SCORE not in values

        def rematch(earlier: int | None, episodes: int, seed: int) -> Work[Array]:
            opponents = [self._random_play(episodes, np.random.default_rng(seed))] if against_random else []
            return (yield from self._play(opponents, episodes, Seed(seed))).scored_by(settings.score)

        text = score_remark(values, settings) + describe(values)
        return EvalResult(score, beats_best(score, best), values, text, rematch=None if is_exact else rematch)

    def evaluate(
        self, episodes: int, seed: Seed, explore: Explore | None, against: str | None, load_run: LoadRun
    ) -> dict[str, Any]:
        other = self._other_run(against, load_run) if against else None
        with closing(self):
            return finish(self._measure(episodes, seed, other))

    def _other_run(self, path: str, load_run: LoadRun) -> Lineup:
        if path.startswith(("mcts:", "gtp:")):
            raise InputError(f"--against takes another run here, as {self.run.env.name} was learned without its rules")
        if self.algorithm.cooperates:
            raise InputError(f"--against is for opponents, and the run learned {self.run.env.name} as a team")
        other, networks = load_run(path)
        task, own = other.task, self.task
        alike = (task.name, task.agents, task.for_policy.row_fields()) == (own.name, own.agents, own.row_fields())
        if not alike or other.members.keys() != self._lineup.keys():
            raise InputError(f"{path} plays another game, or has other policies: it learned {task.name}")
        if len(own.agents) == 1:
            raise InputError(f"--against is for games of several players, and the run learned {self.run.env.name}")
        return lineup_of(other, networks)

    def _measure(self, episodes: int, seed: Seed, other: Lineup | None) -> Work[dict[str, float]]:
        seats = self._seats(episodes)
        self_play = yield from self._play([], episodes, seed)
        values = self_play.summary()
        for agent, mean in zip(seats.agents, self_play.returns.mean(0).tolist(), strict=True):
            values[f"return/{agent}"] = mean
        has_opponents = len(seats.agents) > 1 and not self.algorithm.cooperates
        opponents: dict[str, Sequence[Lineup]] = {
            "random": [self._random_play(episodes, np.random.default_rng(seed))] if has_opponents else [],
            "pool": self._pool,
            "opponent": [other] if other else [],
        }
        played = [self_play]
        for kind, lineups in opponents.items():
            if lineups:
                played.append((yield from self._play(lineups, episodes, seed)))
                values |= {f"{kind}/{key}": value for key, value in _against(seats, played[-1]).items()}
        values["errors"] = sum(len(results.errors) for results in played)
        if self._exploitability:
            values |= self._exploitability.measure(seats, self._lineup)
        # Self-play's return says nothing where the agents only divide a fixed sum.
        sums = np.concatenate([np.delete(results.returns.sum(1), list(results.errors)) for results in played])
        constant_sum = "random/return" in values and len(sums) > 0 and np.ptp(sums) < 1e-6
        values["self_play_score"] = values["random/return" if constant_sum else "mean_return"]
        if "exploitability" in values and (constant_sum or len(seats.agents) == 1):
            values["self_play_score"] = -values["exploitability"]
        values |= chosen_score(self_play, self.run.evaluation)
        values["self_play_score"] = values.get(CHOSEN_SCORE, values["self_play_score"])
        return with_statistics(values, self_play, "exploitability", *(f"{kind}/return" for kind in OPPONENTS))

    def _seats(self, episodes: int) -> Seats:
        return self._kept.for_games(episodes)[0].seats

    def _random_play(self, episodes: int, random: np.random.Generator) -> Lineup:
        return {name: RandomPolicy(own, random) for name, own in self._seats(episodes).policies.items()}

    def _play(self, opponents: Sequence[Lineup], episodes: int, seed: Seed) -> Work[Results]:
        """Play against these opponents, or without any in self-play."""
        seating = _seating(self._seats(episodes), episodes, len(opponents))
        results = yield from self._kept.play(lambda lane: [self._lineup, *opponents], seating, seed.spawn(1)[0])
        if self._heartbeat:
            self._heartbeat.work += int(results.lengths.sum())
        return results

    @cached_property
    def _exploitability(self) -> "Exploitability | None":
        env = openspiel_env(self.run.env)
        remembers = not all(member.stateless for member in self.algorithm.members.values())
        is_table = not remembers and all(hasattr(policy, "predict") for policy in self._lineup.values())
        if env is None or self.algorithm.cooperates or not is_table:
            return None
        from actors.evaluation.exploitability import Exploitability  # which imports OpenSpiel

        return Exploitability.of(env)

    def record(self, seed: Seed, explore: Explore | None, max_steps: int = 0) -> Work[Recording]:
        hide_pygame()
        can_render = self.task.has_states or takes_render_mode(self.run.env)
        with closing(SeatGames(self.algorithm, rendering(self.run.env) if can_render else self.run.env, 1)) as arena:
            film = Film(partial(self._picture if can_render else self._as_seen, arena.seats))
            arena.seats.on_game_over = lambda env: film.end()  # the next game begins within the same step
            results = yield from play(arena, [self._lineup], alone(1, len(self.task.agents)), seed, film.on_step)
        returns = ", ".join(f"{one:g}" for one in results.returns[0])
        return Recording.of(film.frames, f"{self.task.name}, returns {returns}")

    def _picture(self, seats: Seats) -> Image | str:
        picture = seats.envs[0].render()
        if picture is None:
            raise InputError(f"environment {self.task.name!r} renders nothing in the mode rgb_array")
        return picture if isinstance(picture, str) else pictures.from_pixels(picture)

    def _as_seen(self, seats: Seats) -> Image | str:
        """The view of the first agent that is to act."""
        name, views = next(iter(seats.views.items()))
        task = self.algorithm.members[name].task
        column = pictures.shown_part(task)
        return pictures.from_frame(views.situation.frames[column][0, -1], task.all_parts[column].scale)

    def close(self) -> None:
        self._kept.close()


def lineup_of(algorithm: Algorithm[Section], networks: nn.ModuleDict) -> Lineup:
    """The policies to evaluate."""
    return {name: member.policy(networks, None) for name, member in algorithm.members.items()}


def _seating(seats: Seats, games: int, opponents: int) -> Array:
    """[games, agents]: 0 where the evaluated weights play, and elsewhere an opponent, counted from 1.

    They take each policy's seats in turn, or with one policy each seat in turn. Every opponent meets every such side.
    """
    seating = alone(games, len(seats.agents))
    if not opponents:
        return seating
    sides = [own.seats for own in seats.policies.values()]
    if len(sides) == 1:
        sides = list(sides[0][:, None])
    for game in range(games):
        seating[game] = 1 + game // len(sides) % opponents
        seating[game, sides[game % len(sides)]] = 0
    return seating


def _against(seats: Seats, results: Results) -> dict[str, float]:
    """The values of the games against one kind of opponent."""
    tally = results.tally
    values = {"return": float(results.scores.mean()), "win_rate": tally.wins / tally.games} | match_rating(tally)
    for name, policy in seats.policies.items():
        played = results.ours[:, policy.seats[0]]
        if len(seats.policies) > 1 and played.any():
            values[f"return/{name}"] = float(results.scores[played].mean())
    return values


def describe(values: Mapping[str, float]) -> str:
    """An evaluation's results in one line."""
    returns = [
        f"{key.removeprefix('return/')} {format_score(value)}"
        for key, value in values.items()
        if key.startswith("return/")
    ]
    parts = [f"mean return {format_score(values['mean_return'])} over {values['episodes']} episodes"]
    if (success := values.get(SUCCESS)) is not None:
        parts[0] += f", {success:.0%} successes"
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
