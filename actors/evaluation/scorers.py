"""The interface by which the evaluator scores a set of weights, and the scorers of mean return."""

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Protocol, TypeVar

import numpy as np
from torch import nn

from actors.environments.batched import BatchedEnvironments
from actors.environments.factory import make_environments
from actors.evaluation.episodes import Evaluation, copies_for, remarks
from actors.evaluation.watched import WatchedEpisode
from protocol.algorithm import Algorithm, Explore
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.metrics import format_score
from protocol.formats.run_folder import RunFolder
from protocol.lifecycle import building
from protocol.meters import Heartbeat
from protocol.settings import Section
from protocol.transport.packing import Array

T = TypeVar("T")
Work = Generator[bool, None, T]  # yields False after each small piece of work
# Plays the loaded weights again, and gives each episode's score. It takes the update count of those weights if they
# are not the ones just assessed, the number of episodes, and a seed that decides them.
Rematch = Callable[[int | None, int, int], Work[Array]]
SAMPLING_ERRORS = 2.0  # standard errors by which sampling must beat greedy play, whose actions are repeatable


@dataclass(frozen=True)
class EvalResult:
    """The outcome of evaluating one set of weights."""

    score: float  # what `stop.score` is compared with
    beats_best: bool  # the weights are at least as good as those in checkpoints/best
    values: dict[str, float]  # for metrics.jsonl
    text: str  # for the log
    tasks: Mapping[str, "EvalResult"] = field(default_factory=dict)  # each task's result, in a multi-task run
    rematch: Rematch | None = None  # for a noisy score that did not come from playing against `best`
    watched: WatchedEpisode | None = None  # one of the episodes that gave the score


class Scorer(Protocol):
    """Evaluates a policy whose weights the evaluator replaces between calls."""

    def assess(self, updates: int, episodes: int, best: Checkpoint | None, /) -> Work[EvalResult]:
        """Evaluate the current weights, trained for `updates` updates, and compare them with the checkpoint `best`.

        The generator yields False after each small piece of work, and returns the result.
        """

    def close(self) -> None:
        """Close any environments. A later `assess` builds new ones."""


def differ(ours: Array, theirs: Array, errors: float) -> bool:
    """Whether the means of two sides' scores on the same seeds lie more than so many standard errors apart."""
    gaps = ours - theirs
    noise = gaps.std(ddof=1) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0
    return bool(abs(gaps.mean()) > errors * noise)


def exploring(seed: np.random.SeedSequence | int) -> Explore:
    """For a policy that is to sample its actions as an actor's does."""
    return Explore(np.random.default_rng(seed), rank=np.zeros(1))


class MeanReturn:
    """Scores a single-player task by the mean return of fresh episodes.

    A policy that `samples` plays them both ways, as its likeliest action alone can lead it round in circles.
    """

    def __init__(
        self,
        algorithm: Algorithm[Section],
        networks: nn.ModuleDict,
        folder: RunFolder,
        seed: np.random.SeedSequence,
        heartbeat: Heartbeat,
    ) -> None:
        self._run = algorithm.run
        self._task = algorithm.task
        self._policies = {False: algorithm.policy(networks, None)}  # by whether it samples
        if algorithm.samples:
            self._policies[True] = algorithm.policy(networks, exploring(seed))
        self._folder = folder
        self._random = np.random.default_rng(seed)
        self._heartbeat = heartbeat
        self._environments: BatchedEnvironments | None = None  # reused between evaluations

    def assess(self, updates: int, episodes: int, best: Checkpoint | None) -> Work[EvalResult]:
        seed = int(self._random.integers(2**62))
        watched = {samples: WatchedEpisode(self._task) for samples in self._policies}
        greedy = yield from self._play(False, episodes, seed, watched[False])
        values = greedy.summary()
        sampled = False
        if True in self._policies:
            other = yield from self._play(True, episodes, seed, watched[True])
            means = {"greedy_return": fmean(greedy.scores), "sampled_return": fmean(other.scores)}
            is_clear = differ(other.in_order(), greedy.in_order(), SAMPLING_ERRORS)
            sampled = is_clear and means["sampled_return"] > means["greedy_return"]
            values = (other if sampled else greedy).summary() | means | {"sampled": int(sampled)}

        def rematch(earlier: int | None, episodes: int, seed: int) -> Work[Array]:
            samples = sampled if earlier is None else self._folder.samples_better(earlier, self._task.name)
            return (yield from self._play(samples, episodes, seed)).in_order()

        score = values["mean_return"]
        text = f"{format_score(score)} ± {format_score(values['std_return'])} over {episodes} episodes{remarks(values)}"
        return EvalResult(score, beats_best(score, best), values, text, rematch=rematch, watched=watched[sampled])

    def _play(self, samples: bool, episodes: int, seed: int, watched: WatchedEpisode | None = None) -> Work[Evaluation]:
        count = copies_for(self._run, episodes)
        if self._environments is None or self._environments.count < count:
            self.close()
            with building():
                self._environments = make_environments(self._run, self._task, count)
        policy, settings = self._policies[samples], self._run.evaluation
        seeds = np.random.SeedSequence(seed)
        evaluation = Evaluation(self._environments, policy, settings, episodes, seeds, self._training_length)
        while not evaluation.done:
            evaluation.step()
            if watched:
                watched.see(evaluation, self._environments)
            self._heartbeat.work += count
            yield False
        return evaluation

    def _training_length(self) -> float:
        """The mean length of recent training episodes, or infinity while none has ended."""
        servers = self._folder.saved_status().replay
        results = servers[0].task_results.get(self._task.name, servers[0].results) if servers else None
        return results.mean_length if results else math.inf

    def close(self) -> None:
        environments, self._environments = self._environments, None
        if environments is not None:
            environments.close()


class AllTasks:
    """Scores a multi-task run by the mean of its tasks' mean returns."""

    def __init__(self, scorers: Mapping[str, Scorer]) -> None:
        self._scorers = scorers

    def assess(self, updates: int, episodes: int, best: Checkpoint | None) -> Work[EvalResult]:
        results = {}
        for task, scorer in self._scorers.items():
            results[task] = yield from scorer.assess(updates, episodes, None)
        score = fmean(result.score for result in results.values())

        def rematch(earlier: int | None, episodes: int, seed: int) -> Work[Array]:
            scores = []
            for result in results.values():
                assert result.rematch
                scores.append((yield from result.rematch(earlier, episodes, seed)))
            return np.asarray(np.mean(scores, axis=0))

        text = f"{format_score(score)} on average over {len(results)} tasks"
        watched = next(iter(results.values())).watched
        return EvalResult(score, beats_best(score, best), {"mean_return": score}, text, results, rematch, watched)

    def close(self) -> None:
        for scorer in self._scorers.values():
            scorer.close()


def beats_best(score: float, best: Checkpoint | None) -> bool:
    return best is None or best.counters.score is None or score >= best.counters.score
