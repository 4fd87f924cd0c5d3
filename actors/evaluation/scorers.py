"""How the evaluator scores one set of weights."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Protocol

import numpy as np

from actors.environments.factory import AnyEnvironments, make_environments
from actors.evaluation.episodes import MAX_ENVIRONMENTS, Evaluation
from protocol.algorithm import Algorithm, Policy
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.metrics import format_score
from protocol.meters import Heartbeat
from protocol.settings import Section


@dataclass(frozen=True)
class EvalResult:
    score: float  # what `stop.score` is compared with
    beats_best: bool
    values: dict[str, float]  # for metrics.jsonl
    text: str  # for the log
    tasks: Mapping[str, "EvalResult"] = field(default_factory=dict)  # each one's own, if there are several


class Scorer(Protocol):
    def assess(self, step: int, episodes: int, best: Checkpoint | None, /) -> Generator[bool, None, EvalResult]:
        """Yields False after each small piece of work."""

    def close(self) -> None: ...


class MeanReturn:
    """For a task of one player."""

    def __init__(
        self, algorithm: Algorithm[Section], policy: Policy, seed: np.random.SeedSequence, heartbeat: Heartbeat
    ) -> None:
        self._run, self._task = algorithm.run, algorithm.task
        self._policy, self._seed, self._heartbeat = policy, seed, heartbeat
        self._environments: dict[int, AnyEnvironments] = {}

    def assess(self, step: int, episodes: int, best: Checkpoint | None) -> Generator[bool, None, EvalResult]:
        count = min(episodes, MAX_ENVIRONMENTS)
        if count not in self._environments:
            self._environments[count] = make_environments(self._run, self._task, count)
        seed = self._seed.spawn(1)[0]
        evaluation = Evaluation(self._environments[count], self._policy, self._run.evaluation, episodes, seed)
        while not evaluation.done:
            evaluation.step()
            self._heartbeat.work += count
            yield False
        values = evaluation.summary()
        score = values["mean_return"]
        text = f"{format_score(score)} ± {format_score(values['std_return'])} over {episodes} episodes"
        return EvalResult(score, _beats(score, best), values, text)

    def close(self) -> None:
        for environments in self._environments.values():
            environments.close()


class AllTasks:
    """Scores the mean of the tasks' mean returns."""

    def __init__(self, judges: Mapping[str, Scorer]) -> None:
        self._judges = judges

    def assess(self, step: int, episodes: int, best: Checkpoint | None) -> Generator[bool, None, EvalResult]:
        verdicts = {}
        for task, judge in self._judges.items():
            verdicts[task] = yield from judge.assess(step, episodes, None)
        score = fmean(verdict.score for verdict in verdicts.values())
        text = f"{format_score(score)} on average over {len(verdicts)} tasks"
        return EvalResult(score, _beats(score, best), {"mean_return": score}, text, verdicts)

    def close(self) -> None:
        for judge in self._judges.values():
            judge.close()


def _beats(score: float, best: Checkpoint | None) -> bool:
    return best is None or best.counters.score is None or score >= best.counters.score
