"""Sizes a live run whose policy lag is bounded, so that every actor has room to play.

The bound admits about `max_lag` batches of unrolls at once, however many actors there are. So the batch's copies of the
environment are divided among the actors, which leaves the batch as it is. Past that it grows, which costs learning, so
only while the learner waits for data, and only within `learner.max_batch_growth`.

A call of the policy costs nearly as much for one copy as for many. So where the environment mostly waits and the actors
are still short of cores, twice the copies and twice the batch are tried, and kept if that is much faster.
"""

import math

from actors.environments.side_by_side.choice import side_by_side
from actors.reservation import group_sizes
from protocol.formats.run_folder import RunStatus
from protocol.interfaces.algorithm import Algorithm
from protocol.messages import Resize
from protocol.settings import Section

SETTLE_SECONDS = 6.0  # for which the batch must have been the bottleneck before it grows. A report covers 5 s
WORTHWHILE = 1.2  # the factor by which twice the copies must raise the rate of steps
FEWEST_UPDATES = 50  # that a grown batch must leave of a budget of steps


class Sizer:
    """Keeps `copies`, `batch_size`, `actors_at_once` and `actors_most` of a run's status up to date."""

    def __init__(self, algorithm: Algorithm[Section], tasks: int, status: RunStatus) -> None:
        run = algorithm.run
        self._algorithm = algorithm
        self._status = status
        self._max_lag = algorithm.max_lag or 0
        self._batch = run.learner.batch_size
        self._most_copies = run.actors.environments
        # Only copies that take turns are played sooner by more actors.
        spaces = next(iter(algorithm.members.values())).task.spaces
        at_once = (spaces and spaces.width) or side_by_side(algorithm, self._most_copies, repeatable=False)
        self._fewest_copies = self._most_copies if at_once else 1
        self._waits = bool(spaces and spaces.waits)
        self._growth = 1
        self._most_growth = run.learner.max_batch_growth
        if run.stop.steps:
            updates = run.stop.steps // (tasks * self._batch * algorithm.cut.length)
            self._most_growth = max(1, min(self._most_growth, updates // FEWEST_UPDATES))
        self._divided = False  # whether actors have ever been told to change their copies
        self._unsettled_at = math.inf
        self._actors = 0
        self._surplus = 1  # the factor by which an actor has more copies than its share of the ungrown batch
        self._rate_before = 0.0  # the last doubling, until that is judged. Infinite once one has not paid
        self._steady_since = math.inf
        status.copies = self._most_copies
        status.batch_size = self._batch

    @property
    def request(self) -> Resize:
        """What the replay server must know."""
        silent = [int(name.removeprefix("actor-")) for name in self._status.silent if name.startswith("actor-")]
        return Resize(self._status.copies if self._divided else 0, self._growth, silent)

    def update(self, actors: int, now: float) -> bool:
        """Choose the sizes for this many actors. Returns whether they have changed."""
        status = self._status
        before = (status.copies, self._growth)
        if actors:
            if self._waits:
                self._choose_surplus(actors, now)
            status.copies = self._choose_copies(actors)
            self._divided |= status.copies < self._most_copies
            self._growth = self._choose_growth(actors, now)
        status.batch_size = self._growth * self._batch
        status.actors_at_once = self._room_for(status.copies, self._growth)
        status.actors_most = self._room_for(self._fewest_copies, self._most_growth)
        changed = before != (status.copies, self._growth)
        if changed or status.bottleneck != "batch":
            self._unsettled_at = now
        return changed

    def _room_for(self, copies: int, growth: int) -> int:
        """How many actors with these copies can play at once, beside the unrolls that wait for their batch to fill."""
        playing = group_sizes(self._algorithm, copies)[0]
        batch = growth * self._batch
        none_wait = self._max_lag > 0 and playing % batch == 0
        return max(1, (max(1, self._max_lag) + none_wait) * batch // playing)

    def _choose_surplus(self, actors: int, now: float) -> None:
        status = self._status
        if actors != self._actors:
            self._actors, self._surplus, self._rate_before = actors, 1, 0.0
        own = [report for report in status.actors if not report.outside]
        if [report.copies for report in own if report.rate] != [status.copies] * actors:
            self._steady_since = math.inf
        self._steady_since = min(self._steady_since, now)
        if now < self._steady_since + SETTLE_SECONDS or self._rate_before == math.inf:
            return
        rate = sum(report.rate for report in own)
        if rate < WORTHWHILE * self._rate_before:
            self._surplus, self._rate_before = self._surplus // 2, math.inf
        elif (
            status.bottleneck == "cores" and status.copies < self._most_copies and 2 * self._growth <= self._most_growth
        ):
            self._surplus, self._rate_before = 2 * self._surplus, rate
        else:
            self._rate_before = 0.0

    def _choose_copies(self, actors: int) -> int:
        if actors <= self._room_for(self._most_copies, 1):
            return self._most_copies
        share = max(1, self._max_lag) * self._batch // actors
        wanted = min(self._surplus * max(share, self._fewest_copies), self._most_copies)
        # A change ends the episodes under way, and an actor with a few copies too few works all the same.
        nearly = self._surplus == 1 and self._status.copies < wanted < 2 * self._status.copies
        return self._status.copies if nearly else wanted

    def _choose_growth(self, actors: int, now: float) -> int:
        status = self._status
        enough = (growth for growth in range(1, self._most_growth) if self._room_for(status.copies, growth) >= actors)
        needed = next(enough, self._most_growth)
        if self._surplus > 1:
            return needed
        if status.bottleneck != "batch" or now < self._unsettled_at + SETTLE_SECONDS:
            return min(needed, self._growth)
        learner_works = max(0.001, 1 - status.learners[0].waiting)
        return min(needed, math.ceil(self._growth / learner_works))
