"""`repertory scale RUN auto`: chooses a live run's number of actors from their reports.

Every change is an experiment. One that does not pay is undone, and becomes a limit that later changes respect, so the
count settles. The limits are dropped when hosts come or go, or when the rate at an unchanged count moves far.
"""

import math
from statistics import fmean
from typing import NamedTuple

from deploy.monitor import bottleneck
from protocol.formats.run_folder import RunStatus
from protocol.messages import Report

SETTLE_SECONDS = 5.0  # a report covers this much time, so after a change it still describes the old count
# The length of a measurement. It doubles with each change that is undone, so that noise causes ever fewer changes.
FIRST_MEASURE_SECONDS = 5.0
LONGEST_MEASURE_SECONDS = 320.0
STARTING_SECONDS = 600.0  # after this long, the run is measured without the actors that have still not reported
HEADROOM = 1.25  # actors for each one that would just keep up
IDLE = 0.35  # actors are removed if they wait more than this fraction of their time. HEADROOM leaves them at 0.2
# For how long they must do so. An idle actor costs little, and one that has to start again costs much. It doubles
# whenever actors have to come back, so a learner whose speed drifts causes ever fewer changes.
FIRST_IDLE_SECONDS = 30.0
NOTABLE = 1.1  # rates that differ by less than this factor count as equal
NEW_WORKLOAD = 1.5  # the factor by which the rate must move for the limits to be dropped


class Load(NamedTuple):
    """What the roles report, at one moment or averaged over a measurement."""

    steps: float  # per second, of all actors
    updates: float  # per second
    actors_wait: float  # fractions of their time
    learners_wait: float
    replay_busy: float


class Choice(NamedTuple):
    actors: int
    reason: str


class Autoscaler:
    """Keeps the number of actors from `least` to `most`. With `rate_limited`, the learner waits for them."""

    def __init__(self, most: int, rate_limited: bool, least: int = 1) -> None:
        self._least = least
        self._most = most
        self._rate_limited = rate_limited
        self._room = 0
        self._floor = least
        self._ceiling = most
        self._steps_at_limit: float | None = None  # the rate that a change was undone to regain
        self._before_change: tuple[int, Load] | None = None
        self._growth = 4  # the largest factor of the next increase
        self._measure_seconds = FIRST_MEASURE_SECONDS
        self._idle_seconds = FIRST_IDLE_SECONDS
        self._idle_for = 0.0  # the length of the last measurements in a row in which actors were idle
        self._last_change_removed = False
        self._readings: list[Load] = []
        self._counts = (0, 0, 0, 0)  # actors wanted, actors that report, their copies, and the batch's size
        self._steady_since = 0.0

    def choose(self, status: RunStatus, room: int, now: float) -> Choice | None:
        """Take the run's newest status, and return a change if one is due. `room` is how many actors the hosts fit."""
        count = status.actors_wanted
        if room != self._room:
            self._room = room
            self._drop_limits()
        allowed = max(1, min(count, self._most, room))
        if allowed != count:
            self._before_change = None
            return Choice(allowed, "the nearest number that the hosts and the maximum allow")
        load = self._measure(status, now)
        if load is None:
            return None
        return self._undo_if_useless(count, load) or self._try_change(count, load)

    def _drop_limits(self) -> None:
        self._floor = self._least
        self._ceiling = self._most
        self._steps_at_limit = None

    def _measure(self, status: RunStatus, now: float) -> Load | None:
        """Add a reading if the run is steady. Returns their mean once they span a measurement."""
        actors = [report for report in status.actors if not report.outside]
        counts = (status.actors_wanted, len(actors), status.copies, status.batch_size)
        batch_will_grow = status.bottleneck == "batch" and status.actors_at_once < status.actors_most
        if counts != self._counts or status.silent or batch_will_grow or not (actors and status.learners):
            self._counts = counts
            self._steady_since = now
            self._readings.clear()
        settled = self._steady_since + (SETTLE_SECONDS if len(actors) == status.actors_wanted else STARTING_SECONDS)
        if now < settled:
            return None
        self._readings.append(
            Load(
                sum(report.rate for report in actors),
                status.learners[0].rate,
                fmean(report.waiting for report in actors),
                fmean(report.waiting for report in status.learners),
                max((shard.busy for shard in status.replay), default=0.0),
            )
        )
        if now < settled + self._measure_seconds:
            return None
        load = Load(*map(fmean, zip(*self._readings, strict=True)))
        self._readings.clear()
        self._steady_since = now - SETTLE_SECONDS
        return load if load.steps else None

    def _undo_if_useless(self, count: int, load: Load) -> Choice | None:
        """Judge the last change, if this is the first measurement since."""
        if self._before_change is None:
            return None
        old_count, old = self._before_change
        self._before_change = None
        if count > old_count:
            # Without a rate limiter, actors can gain steps by taking the learner's processor.
            starves_learner = load.updates < old.updates / 2
            if load.steps > NOTABLE * old.steps and not starves_learner:
                nearly_linear = load.steps / count > 0.75 * old.steps / old_count
                self._growth = 4 if nearly_linear else 2
                return None
            self._ceiling = old_count
            reason = "more slowed the learner" if starves_learner else "more were no faster"
        else:
            if NOTABLE * load.steps > old.steps:
                return None
            self._floor = old_count
            reason = "fewer were slower"
        self._steps_at_limit = old.steps
        self._measure_seconds = min(2 * self._measure_seconds, LONGEST_MEASURE_SECONDS)
        return Choice(old_count, reason)

    def _try_change(self, count: int, load: Load) -> Choice | None:
        if self._steps_at_limit and not 1 / NEW_WORKLOAD < load.steps / self._steps_at_limit < NEW_WORKLOAD:
            self._drop_limits()
        working = count * (1 - load.actors_wait)
        self._idle_for = self._idle_for + self._measure_seconds if load.actors_wait > IDLE else 0.0
        if self._actors_are_bottleneck(load):
            needed = working / max(0.001, 1 - load.learners_wait) if self._rate_limited else math.inf
            wanted = math.ceil(min(HEADROOM * max(needed, count), self._growth * count))
            choice = Choice(min(wanted, self._ceiling, max(count, self._room)), "they are the bottleneck")
        elif self._idle_for >= self._idle_seconds:
            wanted = min(count, max(math.ceil(HEADROOM * working), self._floor))
            choice = Choice(wanted, f"they wait {load.actors_wait:.0%} of their time")
        else:
            return None
        if choice.actors == count:
            return None
        if self._last_change_removed and choice.actors > count:
            self._idle_seconds *= 2
        self._last_change_removed = choice.actors < count
        self._idle_for = 0.0
        self._before_change = (count, load)
        return choice

    def _actors_are_bottleneck(self, load: Load) -> bool:
        if not self._rate_limited:  # the learner never waits, so only the server can hold the actors back
            return load.actors_wait < 0.1
        learner = Report("learner", waiting=load.learners_wait)
        return bottleneck(load.replay_busy, [learner], [Report("actor", waiting=load.actors_wait)]) == "actors"
