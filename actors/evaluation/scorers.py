"""The interface by which the evaluator scores a set of weights, and the scorers of mean return."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Protocol

import numpy as np

from actors.environments.batched import BatchedEnvironments
from actors.environments.factory import make_environments
from actors.evaluation.episodes import Evaluation, copies_for
from protocol.algorithm import Algorithm, Policy
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.metrics import format_score
from protocol.lifecycle import building
from protocol.meters import Heartbeat
from protocol.settings import Section


@dataclass(frozen=True)
class EvalResult:
    """The outcome of evaluating one set of weights."""

    score: float  # what `stop.score` is compared with
    beats_best: bool  # the weights are at least as good as those in checkpoints/best
    values: dict[str, float]  # for metrics.jsonl
    text: str  # for the log
    tasks: Mapping[str, "EvalResult"] = field(default_factory=dict)  # each task's result, in a multi-task run


class Scorer(Protocol):
    """Evaluates a policy whose weights the evaluator replaces between calls."""

    def assess(self, updates: int, episodes: int, best: Checkpoint | None, /) -> Generator[bool, None, EvalResult]:
        """Evaluate the current weights, trained for `updates` updates, and compare them with the checkpoint `best`.

        The generator yields False after each small piece of work, and returns the result.
        """

    def close(self) -> None:
        """Close any environments. A later `assess` builds new ones."""


class MeanReturn:
    """Scores a single-player task by the mean return of fresh episodes."""

    def __init__(
        self, algorithm: Algorithm[Section], policy: Policy, seed: np.random.SeedSequence, heartbeat: Heartbeat
    ) -> None:
        self._run = algorithm.run
        self._task = algorithm.task
        self._policy = policy
        self._seed = seed
        self._heartbeat = heartbeat
        self._environments: BatchedEnvironments | None = None  # reused between evaluations

    def assess(self, updates: int, episodes: int, best: Checkpoint | None) -> Generator[bool, None, EvalResult]:
        count = copies_for(self._run, episodes)
        if self._environments is None or self._environments.count < count:
            self.close()
            with building():
                self._environments = make_environments(self._run, self._task, count)
        seed = self._seed.spawn(1)[0]
        evaluation = Evaluation(self._environments, self._policy, self._run.evaluation, episodes, seed)
        while not evaluation.done:
            evaluation.step()
            self._heartbeat.work += count
            yield False
        values = evaluation.summary()
        score = values["mean_return"]
        text = f"{format_score(score)} ± {format_score(values['std_return'])} over {episodes} episodes"
        return EvalResult(score, beats_best(score, best), values, text)

    def close(self) -> None:
        environments, self._environments = self._environments, None
        if environments is not None:
            environments.close()


class AllTasks:
    """Scores a multi-task run by the mean of its tasks' mean returns."""

    def __init__(self, scorers: Mapping[str, Scorer]) -> None:
        self._scorers = scorers

    def assess(self, updates: int, episodes: int, best: Checkpoint | None) -> Generator[bool, None, EvalResult]:
        results = {}
        for task, scorer in self._scorers.items():
            results[task] = yield from scorer.assess(updates, episodes, None)
        score = fmean(result.score for result in results.values())
        text = f"{format_score(score)} on average over {len(results)} tasks"
        return EvalResult(score, beats_best(score, best), {"mean_return": score}, text, results)

    def close(self) -> None:
        for scorer in self._scorers.values():
            scorer.close()


def beats_best(score: float, best: Checkpoint | None) -> bool:
    return best is None or best.counters.score is None or score >= best.counters.score
