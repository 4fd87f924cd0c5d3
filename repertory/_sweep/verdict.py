"""Which trials of a search are run again, which trial of a sweep is ahead, and whether that is more than luck."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from repertory._sweep.outcome import Outcome, Stage

LEADERS = 3
MAX_NAMED = 10  # trials in one sentence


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
