"""Evaluates a single agent by the mean return of fresh episodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import nn

from actors.environments.batched import BatchedEnvironments, gymnasium_environments, make_environments
from actors.environments.info_columns import SUCCESS
from actors.environments.registry import renders
from actors.environments.side_by_side.one_agent import EnvironmentApart
from actors.evaluation import pictures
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
    differ,
    exploring,
    score_remark,
    with_statistics,
)
from actors.evaluation.two_players import record_game
from actors.evaluation.video import Film, Recording, hide_pygame, rendering
from protocol.errors import InputError
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.metrics import evaluation_score, format_score
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.policy import Explore, Policy
from protocol.settings import EvaluationSettings, Section
from protocol.transport.packing import Array

# An episode is stuck once it has earned nothing for this many steps, and for this many times the usual length.
STUCK_STEPS = 2000
STUCK_LENGTHS = 10
SAMPLING_ERRORS = 2.0  # standard errors by which sampling must beat greedy play, whose actions are repeatable
WATCHED_FRAMES = 100


class Episodes(Arena[Policy]):
    """Environments with one seat. An episode is cut off as stuck only if `usual_length`, training's, is finite."""

    def __init__(self, environments: BatchedEnvironments, settings: EvaluationSettings) -> None:
        self.count = environments.count
        self.limit = settings.step_limit(environments.time_limit)
        self.environments = environments
        self.usual_length: Callable[[], float] = lambda: math.inf
        self._settings = settings

    def reset(self, seed: Seed) -> None:
        self.environments.reset(seed)
        self._idle_steps = np.zeros(self.count, np.int64)  # since each episode's last reward

    def choose(self, players: Sequence[Policy], seating: Array, playing: Array, random: np.random.Generator) -> None:
        (policy,) = players
        self._playing = playing
        self._actions = policy.act(self.environments.situation, 1.0).action
        if self._settings.epsilon:
            is_random = random.random(self.count) < self._settings.epsilon
            # Transposed so that the mask also broadcasts over continuous actions, [environments, actions].
            self._actions = np.where(is_random, self.environments.random_actions(random).T, self._actions.T).T

    def step(self) -> dict[int, Ending]:
        environments = self.environments
        self._idle_steps = (self._idle_steps + 1) * (environments.step(self._actions)["reward"] == 0)
        self.returns, self.lengths = environments.scores[:, None], environments.lengths
        ended = {index: Ending([self.returns[index, 0]], self.lengths[index], cut_off=True) for index in self._stuck()}
        for index, episode in zip(np.flatnonzero(environments.ended).tolist(), environments.episodes(), strict=True):
            ended[index] = Ending([episode.score], episode.length, episode.statistics)
        for index, (score, length, error) in environments.raised.items():
            ended[index] = Ending([score], length, error=error)
        return ended

    def _stuck(self) -> list[int]:
        """Only looked at every STUCK_STEPS idle steps, as `usual_length` may read a file."""
        due = self._playing & (self._idle_steps > 0) & (self._idle_steps % STUCK_STEPS == 0)
        if self._settings.max_steps or not due.any():
            return []
        return np.flatnonzero(due & (self._idle_steps >= STUCK_LENGTHS * self.usual_length())).tolist()

    def close(self) -> None:
        self.environments.close()


class SingleAgent(Mode):
    """The mode of a Gymnasium environment, and of a board game of one player."""

    def __init__(self, algorithm: Algorithm[Section], networks: nn.ModuleDict) -> None:
        super().__init__(algorithm, networks)
        run, task = self.run, self.task
        self.kept = KeptArena(
            algorithm,
            lambda count: Episodes(make_environments(run, task, count), run.evaluation),
            lambda lane: Episodes(EnvironmentApart(run, task, lane), run.evaluation),
        )
        self._shown = pictures.shown_part(task)

    def scorer(self, context: ScorerContext) -> Scorer:
        self.kept.repeatable = context.role.repeatable
        return MeanReturn(self, context)

    def players(self, explore: Explore | None) -> Callable[[int], list[Policy]]:
        """Gives each lane a policy of its own, as a policy keeps its recurrent state."""
        return cache(lambda lane: [self.algorithm.policy(self.networks, explore)])

    def evaluate(
        self, episodes: int, seed: Seed, explore: Explore | None, against: str | None, load_run: LoadRun
    ) -> dict[str, Any]:
        if against:
            raise InputError(f"--against is for games of two players, and the run learned {self.task.name}")
        with closing(self):
            results = finish(self.kept.play(self.players(explore), alone(episodes), seed))
        return _summary(results, self.run.evaluation)

    def record(self, seed: Seed, explore: Explore | None, max_steps: int = 0) -> Work[Recording]:
        policy = self.algorithm.policy(self.networks, explore)
        if self.task.game:
            return (yield from record_game(self.task.game, policy, self.run, seed))
        hide_pygame()
        can_render = renders(self.run.env)
        environment = gymnasium_environments(rendering(self.run.env) if can_render else self.run.env, self.task, 1)
        with closing(Episodes(environment, self.run.evaluation)) as arena:
            arena.limit = min(arena.limit, max_steps or arena.limit)
            if can_render:
                film = Film(lambda: pictures.from_pixels(environment.render()))
            else:
                film = Film(lambda: self._draw(self.observation(arena)))
            results = yield from play(arena, [policy], alone(1), seed, film.on_step)
        return Recording.of(film.frames, f"{self.task.name}, {_first_episode(results)}")

    def observation(self, arena: Episodes) -> Array:
        """What a video shows of the first environment's observation: an image if there is one."""
        return np.array(arena.environments.situation.frames[self._shown][0, -1])

    def as_seen(self, film: Film[Array], results: Results) -> Recording:
        """An evaluation's first episode, drawn from the agent's observations, at no cost to the environment."""
        caption = f"{self.task.name} as the agent saw it, {_first_episode(results)}"
        return Recording.of([self._draw(frame) for frame in film.frames], caption)

    def _draw(self, observation: Array) -> Image:
        return pictures.from_frame(observation, self.task.all_parts[self._shown].scale)

    def close(self) -> None:
        self.kept.close()


class MeanReturn:
    """A single agent's scorer. A policy that `samples` plays both ways, as its likeliest action may go in circles."""

    def __init__(self, mode: SingleAgent, context: ScorerContext) -> None:
        self._mode = mode
        self._policies = {False: mode.players(None)}  # by whether they sample
        if mode.algorithm.samples:
            self._policies[True] = mode.players(exploring(context.seed))
        self._folder = context.role.folder
        self._random = np.random.default_rng(context.seed)
        self._heartbeat = context.heartbeat
        self._env_steps = context.env_steps

    def __call__(self, updates: int, episodes: int, best: Checkpoint | None) -> Work[EvalResult]:
        seed, settings = int(self._random.integers(2**62)), self._mode.run.evaluation
        results, film = yield from self._play(False, episodes, seed)
        sampled = False
        comparison = {}
        if True in self._policies:
            other, other_film = yield from self._play(True, episodes, seed)
            greedy_return, sampled_return = float(results.scores.mean()), float(other.scores.mean())
            sampled = yield from self._sampling_wins(results.scored_by(settings.score), other.scored_by(settings.score))
            comparison = {"greedy_return": greedy_return, "sampled_return": sampled_return, "sampled": int(sampled)}
            if sampled:
                results, film = other, other_film

        def rematch(earlier: int | None, episodes: int, seed: int) -> Work[Array]:
            samples = sampled if earlier is None else self._folder.samples_better(earlier, self._mode.task.name)
            return self._scores(samples, episodes, seed)

        values = _summary(results, settings) | comparison
        score = evaluation_score(values)
        returns = f"{format_score(values['mean_return'])} ± {format_score(values['std_return'])}"
        if chosen := score_remark(values, settings):
            returns = f"{chosen}return {returns}"
        text = f"{returns} over {episodes} episodes{remarks(values)}"
        # A board is shown as its text, which is not in the observation.
        watched = None if self._mode.task.game or film is None else partial(self._mode.as_seen, film, results)
        return EvalResult(score, beats_best(score, best), values, text, rematch=rematch, watched=watched)

    def _sampling_wins(self, greedy: Array, sampling: Array) -> Work[bool]:
        """While sampling leads by too little to tell, both play on, within the limits of a `challenge`."""
        settings = self._mode.run.evaluation
        most_work = self._heartbeat.work + settings.share * self._env_steps()
        while sampling.mean() > greedy.mean():
            if differ(sampling, greedy, SAMPLING_ERRORS):
                return True
            if len(greedy) >= settings.full_episodes or self._heartbeat.work >= most_work:
                break
            seed = int(self._random.integers(2**62))
            greedy = np.append(greedy, (yield from self._scores(False, settings.episodes, seed)))
            sampling = np.append(sampling, (yield from self._scores(True, settings.episodes, seed)))
        return False

    def _scores(self, samples: bool, episodes: int, seed: int) -> Work[Array]:
        results, _ = yield from self._play(samples, episodes, seed)
        return results.scored_by(self._mode.run.evaluation.score)

    def _play(self, samples: bool, episodes: int, seed: int) -> Work[tuple[Results, Film[Array] | None]]:
        kept = self._mode.kept
        arenas = kept.for_games(episodes)
        for arena in arenas:
            arena.usual_length = self._training_length
        film = Film(partial(self._mode.observation, arenas[0]), WATCHED_FRAMES)

        def on_step(steps: int, playing: Array) -> None:
            film.on_step(steps, playing)
            if steps:
                self._heartbeat.work += min(episodes, arenas[0].count)

        results = yield from kept.play(self._policies[samples], alone(episodes), Seed(seed), on_step)
        if kept.processes:  # `on_step` has seen only the first episode
            self._heartbeat.work += int(results.lengths[1:].sum())
        return results, film

    def _training_length(self) -> float:
        """The mean length of recent training episodes, or infinity while none has ended."""
        servers = self._folder.saved_status().replay
        results = servers[0].task_results.get(self._mode.task.name, servers[0].results) if servers else None
        return results.mean_length if results else math.inf


def _summary(results: Results, settings: EvaluationSettings) -> dict[str, float]:
    values = results.summary() | {"errors": len(results.errors)} | chosen_score(results, settings)
    return with_statistics(values, results)


def _first_episode(results: Results) -> str:
    return f"return {results.scores[0]:g} in {results.lengths[0]:,} steps"


def remarks(values: Mapping[str, float]) -> str:
    """What a reader of an evaluation's score must also know, to follow it in a line of text."""
    notes = [
        f"{values[SUCCESS]:.0%} successes" if SUCCESS in values else "",
        "with sampled actions" if values.get("sampled") else "",
        f"{values['cut_off']} of them cut off" if values["cut_off"] else "",
        f"the environment raised in {values['errors']}, which count as the worst" if values.get("errors") else "",
    ]
    return "".join(f", {note}" for note in notes if note)
