"""A sweep's folder: where its runs are, what they scored, and summary.csv and best.toml."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from protocol.errors import InputError
from protocol.formats.files import write_atomically
from protocol.formats.metrics import evaluation_score, format_score
from protocol.formats.run_folder import RunFolder, RunStatus
from protocol.settings import StopSettings
from repertory._sweep.plan import Trial
from repertory._sweep.space import Values
from repertory._views.aggregate import Estimate, estimate

FORMULA_STARTS = ("=", "+", "-", "@")  # a spreadsheet runs a cell that starts with one of these


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    def config(self, number: int) -> Path:
        return self.path / "configs" / f"trial-{number}.toml"

    def run(self, number: int, seed: int) -> RunFolder:
        return RunFolder(self.path / f"trial-{number}-seed-{seed}")

    def log(self, number: int, seed: int) -> Path:
        return self.path / "logs" / f"trial-{number}-seed-{seed}.log"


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
class Outcome:
    """How a trial has done so far."""

    number: int
    values: Values
    state: str  # finished, pruned, failed or unfinished
    finished: int  # seeds
    score: Estimate | None  # over the finished seeds, or for a pruned trial where it was stopped
    env_steps: float  # the mean over its runs
    seconds: float  # the sum over its runs
    error: str

    @staticmethod
    def of(number: int, trial: Trial, statuses: Sequence[RunStatus | None], error: str) -> "Outcome":
        begun = [status for status in statuses if status]
        finished = [status for status in begun if status.state == "finished"]
        # A run without an evaluator is scored by its training episodes.
        last = [one.mean_return if one.score is None else one.score for one in (begun if trial.pruned else finished)]
        scores = [score for score in last if score is not None]
        if trial.pruned:
            state = "pruned"
        elif len(finished) == len(statuses):
            state = "finished"
        else:
            state = "failed" if error else "unfinished"
        env_steps = fmean(status.env_steps for status in begun) if begun else 0
        seconds = sum(status.seconds for status in begun)
        score = estimate(scores) if scores else None
        return Outcome(number, trial.values, state, len(finished), score, env_steps, seconds, error)

    def __str__(self) -> str:
        text = f"trial {self.number}{describe_values(self.values)}: {self.state}"
        if self.score:
            value, low, high = map(format_score, self.score)
            text += f", score {value}" + (f" ({low} to {high} over {self.finished} seeds)" if self.finished > 1 else "")
        return f"{text}: {self.error}" if self.error else text


def describe_values(values: Values) -> str:
    texts = [f"{key} = {f'{value:.4g}' if isinstance(value, float) else _text(value)}" for key, value in values.items()]
    return f" ({', '.join(texts)})" if texts else ""


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def best_of(outcomes: Sequence[Outcome]) -> Outcome | None:
    """The trial with the highest score, preferring those whose seeds all finished. Fewer steps break a tie."""
    ranks = {
        (one.state == "finished", one.score.value, -one.env_steps, -one.number): one
        for one in outcomes
        if one.score and one.state != "pruned"
    }
    return ranks[max(ranks)] if ranks else None


def write_results(folder: SweepFolder, keys: Sequence[str], outcomes: Sequence[Outcome]) -> None:
    """Write summary.csv, with a column for each of the varied `keys`, and best.toml once a trial has a score."""
    table = io.StringIO()
    writer = csv.writer(table)
    head = ["trial", *keys, "state", "seeds", "score", "score_low", "score_high", "env_steps", "seconds", "error"]
    writer.writerow(map(_cell, head))
    for one in outcomes:
        score = [float(f"{value:.8g}") for value in one.score] if one.score else ["", "", ""]
        totals = [round(one.env_steps), round(one.seconds, 1), one.error]
        row = [one.number, *(one.values[key] for key in keys), one.state, one.finished, *score, *totals]
        writer.writerow(map(_cell, row))
    text = table.getvalue()
    # Excel reads UTF-8 only after a byte order mark.
    write_atomically(folder.path / "summary.csv", text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))
    if best := best_of(outcomes):
        heading = f"# Trial {best.number}, the best of its sweep.\n\n".encode()
        write_atomically(folder.path / "best.toml", heading + folder.config(best.number).read_bytes())


def _cell(value: Any) -> float | str:
    """A number as it is, and anything else as text that a spreadsheet will not take for a formula."""
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    text = _text(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
