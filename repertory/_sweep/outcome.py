"""What each trial of a sweep has scored, which trial is ahead, and whether that is more than luck."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import msgspec

from protocol.errors import InputError
from protocol.formats.metrics import evaluation_score
from protocol.formats.run_folder import RunFolder, RunStatus
from protocol.settings import StopSettings
from repertory._sweep.folder import SweepFile, SweepFolder
from repertory._sweep.space import Values
from repertory._views.aggregate import Estimate, estimate

LEADERS = 3  # the trials of a search that are run again on new seeds
MAX_NAMED = 10  # trials in one sentence


def status_of(run: RunFolder) -> RunStatus | None:
    """None for a run that has not begun, or whose status cannot be read."""
    try:
        return run.status() if run.config.exists() else None
    except InputError:
        return None


def scores_by_tenth(run: RunFolder, stop: StopSettings) -> dict[int, float]:
    """The first evaluation in each tenth of the run's budget, by the number of tenths that were spent."""
    scores: dict[int, float] = {}
    for row in run.recorded("evaluation"):
        if "task" not in row:
            tenths = int(10 * stop.spent(row["seconds"], row["env_steps"], row["step"]) + 0.01)
            scores.setdefault(tenths, evaluation_score(row))
    return scores


@dataclass(frozen=True)
class Stage:
    """The runs of a trial on one range of seeds: its own, or the new ones that confirm a leader."""

    finished: int  # seeds
    env_steps: float  # the mean over its runs
    so_far: Estimate | None  # over the finished seeds, or for a pruned trial where it was stopped
    # `so_far`, unless a seed is missing from it. Seeds that fail or take long tend to be the poor ones.
    score: Estimate | None

    @staticmethod
    def of(statuses: Sequence[RunStatus | None], pruned: bool = False) -> "Stage":
        begun = [status for status in statuses if status]
        finished = [status for status in begun if status.state == "finished"]
        # A run without an evaluator is scored by its training episodes.
        last = [one.mean_return if one.score is None else one.score for one in (begun if pruned else finished)]
        scores = [score for score in last if score is not None]
        so_far = estimate(scores) if scores else None
        env_steps = fmean(status.env_steps for status in begun) if begun else 0
        return Stage(len(finished), env_steps, so_far, so_far if pruned or len(scores) == len(statuses) else None)


@dataclass(frozen=True)
class Outcome:
    """How a trial has done so far."""

    number: int
    values: Values
    state: str  # finished, pruned, failed or unfinished
    own: Stage
    confirmation: Stage | None  # only for a leader of a search
    seconds: float  # the sum over all its runs
    error: str

    @staticmethod
    def read(folder: SweepFolder, stored: SweepFile, number: int) -> "Outcome":
        trial = stored.trials[number]
        own = [status_of(folder.run(number, seed)) for seed in stored.trial_seeds]
        fresh = []
        if number in stored.leaders:
            fresh = [status_of(folder.run(number, seed)) for seed in stored.confirmation_seeds]
        if trial.pruned:
            state = "pruned"
        elif all(status and status.state == "finished" for status in own + fresh):
            state = "finished"
        else:
            state = "failed" if trial.error else "unfinished"
        return Outcome(
            number,
            trial.values,
            state,
            own=Stage.of(own, trial.pruned),
            confirmation=Stage.of(fresh) if fresh else None,
            seconds=sum(status.seconds for status in own + fresh if status),
            error=trial.error,
        )

    @property
    def deciding(self) -> Stage:
        """The runs by which the trial is ranked. A leader's own seeds chose it, so they would count its luck again."""
        return self.confirmation or self.own

    def __str__(self) -> str:
        text = f"trial {self.number}{describe_values(self.values)}: {self.state}"
        if score := self.deciding.score:
            text += f", score {score}"
            if score.runs > 1:
                text += f" over {score.runs} {'new seeds' if self.confirmation else 'seeds'}"
        return f"{text}: {self.error}" if self.error else text


def describe_values(values: Values) -> str:
    texts = [
        f"{key} = {f'{value:.4g}' if isinstance(value, float) else as_text(value)}" for key, value in values.items()
    ]
    return f" ({', '.join(texts)})" if texts else ""


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


@dataclass(frozen=True)
class Verdict:
    best: Outcome | None  # None until a trial has a score from all of its seeds
    doubt: str  # why `best` is no clear winner. Empty if it is one
    leaders: Sequence[Outcome] = ()  # of a search

    def lines(self) -> list[str]:
        """The verdict for the console and the report, and then how a search's other leaders did."""
        lines = [f"There is no clear winner: {self.doubt}"] if self.doubt else []
        if self.best:
            lines.append(f"{'Ahead' if self.doubt else 'Best'} is {self.best}")
        return lines + [f"Also run again was {one}" for one in self.leaders if one is not self.best]


def choose_leaders(outcomes: Sequence[Outcome]) -> set[int]:
    """The numbers of the trials that scored highest on their own seeds."""
    scored = [one for one in outcomes if one.own.score and one.state != "pruned"]
    return {one.number for one in sorted(scored, key=lambda one: _rank(one, one.own), reverse=True)[:LEADERS]}


def judge(outcomes: Sequence[Outcome], search: bool) -> Verdict:
    """Rank a grid's trials by their seeds, and a search's leaders by their new seeds alone.

    A clear winner is clearly above each of its rivals. That needs no correction for their number: more trials give
    luck more chances, but also put a luckier runner-up beside the luckiest.
    """
    trials = [one for one in outcomes if one.state != "pruned"]
    leaders = [one for one in trials if one.confirmation]
    scored = [one for one in trials if one.state == "finished" and one.deciding.score]
    confirmed = [one for one in scored if one.confirmation]
    best = max(confirmed or scored, key=lambda one: _rank(one, one.deciding), default=None)
    if any(one.state == "unfinished" for one in trials):
        doubt = "the sweep has not finished"
    elif best is None:
        doubt = "no trial has a score from all of its seeds"
    elif search and not (best.confirmation and choose_leaders(outcomes) <= {one.number for one in leaders}):
        doubt = "the leaders have not been confirmed on new seeds"
    else:
        doubt = _doubt(best, [one for one in (leaders if search else trials) if one is not best])
    return Verdict(best, doubt, leaders)


def _rank(outcome: Outcome, stage: Stage) -> tuple[float, float, int]:
    """Higher is better. Fewer steps break a tie."""
    return stage.score.value if stage.score else -math.inf, -stage.env_steps, -outcome.number


def _doubt(best: Outcome, rivals: Iterable[Outcome]) -> str:
    """A rival with a failed seed cannot win, but its other seeds may still show that it is as good."""
    score = best.deciding.score
    assert score is not None
    close = [one.number for one in rivals if one.deciding.so_far and not score.clearly_above(one.deciding.so_far)]
    if not close:
        return ""
    named = ", ".join(map(str, close[:MAX_NAMED]))
    if len(close) > MAX_NAMED:
        named += f" and {len(close) - MAX_NAMED} more"
    noun = "trials" if len(close) > 1 else "trial"
    return f"the lead of trial {best.number} over {noun} {named} may be luck. More --seeds may tell them apart"
