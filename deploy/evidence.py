"""What a run's metrics show so far, for the rules of `diagnosis.py` to judge.

Returns have no natural scale, so the rules measure `learned`: how much of the way from the first episodes' mean return
to the best single episode's the recent mean has come.
"""

import math
from collections.abc import Iterable
from statistics import median

from protocol.formats.metrics import FINDING, Finding, Row
from protocol.formats.run_folder import RunStatus

RECENT_ROWS = 3
MOST_ROWS = 2000  # that are kept, thinned evenly
# The share of its budget, and the steps, after which a run should have shown some learning.
EARLY = 0.3
LEAST_STEPS = 2000
EVALUATIONS_IN_A_GAP = 4
# Three standard errors of the difference between two means of 100 episodes, in standard deviations of a return.
LUCK = 3 * math.sqrt(2 / 100)


class Evidence:
    """A run's metrics so far. Symptoms count from its latest launch, as a resume may have cured them."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.evaluations: list[tuple[float, float]] = []  # each one's mean return, and training's at that time
        self.at_launch: dict[str, Finding] = {}  # by cause
        self.status = RunStatus(0)
        self._first_training_return: float | None = None
        self.untrained: Row = {}  # the first evaluation, which may be recorded last
        self.evaluation_length = 0.0  # the highest mean length of an evaluation's episodes
        self._scores_late = False  # rows have returns but no `first_return`, as under short episodes

    def add(self, rows: Iterable[Row]) -> None:
        for row in (row for row in rows if not row.get("task")):
            if row["kind"] == "evaluation":
                self.evaluation_length = max(self.evaluation_length, row.get("mean_length") or 0.0)
            if row["kind"] == FINDING:
                self.at_launch[row["cause"]] = Finding(row["cause"], row["evidence"], row["remedy"])
            elif row["kind"] == "resume":
                self.rows, self.evaluations, self.evaluation_length = [], [], 0.0
                if row.get("scores_reset"):
                    self.at_launch, self._first_training_return, self.untrained = {}, None, {}
            elif row["kind"] == "evaluation" and row.get("step") == 0:
                self.untrained = row
            elif row["kind"] == "evaluation" and row.get("mean_return") is not None and self.has_returns:
                pair = row["mean_return"], self.series("mean_return")[-1]
                self.evaluations = [*self.evaluations[1 - EVALUATIONS_IN_A_GAP :], pair]
            elif row["kind"] == "learner":
                self.rows = [*self.rows[:: 2 if len(self.rows) >= MOST_ROWS else 1], row]
                if self.first_return is None and row.get("first_return") is not None:
                    self._first_training_return = row["first_return"]
                self._scores_late |= "first_return" not in row and row.get("mean_return") is not None

    @property
    def first_return(self) -> float | None:
        if self._first_training_return is None and self._scores_late:
            return self.untrained.get("mean_return")
        return self._first_training_return

    def series(self, name: str) -> list[float]:
        return [row[name] for row in self.rows if row.get(name) is not None]

    def recent(self, name: str) -> float | None:
        values = self.series(name)[-RECENT_ROWS:]
        return median(values) if values else None

    @property
    def has_returns(self) -> bool:
        """Whether it has returns that should rise. Against itself they need not, and such a run has no `Vitals`."""
        return self.first_return is not None and bool(self.series("mean_return") and self.series("varying_inputs"))

    @property
    def gain(self) -> float:
        return self.series("mean_return")[-1] - (self.first_return or 0.0) if self.has_returns else 0.0

    @property
    def luck(self) -> float:
        """A change of the mean return that says nothing."""
        return LUCK * (self.recent("std_return") or 0.0)

    @property
    def learned(self) -> float:
        return self.share_of_the_way(self.gain)

    @property
    def surely_learned(self) -> float:
        return self.share_of_the_way(self.gain - self.luck)

    def share_of_the_way(self, gain: float) -> float:
        room = max(self.series("best_return"), default=0.0) - (self.first_return or 0.0)
        return gain / room if room > 0 else 0.0

    @property
    def had_time(self) -> bool:
        """Whether it is far enough to be judged by its returns. A run that reached `stop.score` is not judged."""
        status = self.status
        is_far = status.progress >= EARLY and status.env_steps >= LEAST_STEPS
        return is_far and self.has_returns and "stop.score" not in status.reason

    def lags(self, learned: float) -> bool:
        """Whether it has had the time to learn that much, and has not."""
        return self.had_time and self.learned < learned

    @property
    def scores(self) -> str:
        return f"the mean return has gone from {self.first_return:.4g} to {self.series('mean_return')[-1]:.4g}"

    def confirmed(self, cause: str, learned: float) -> Finding | None:
        """What the launch suspected, unless the run has surely learned more than that much since."""
        if cause not in self.at_launch or not self.had_time or self.surely_learned > learned:
            return None
        suspicion = self.at_launch[cause]
        return Finding(cause, f"{suspicion.evidence}, and {self.scores}", suspicion.remedy)
