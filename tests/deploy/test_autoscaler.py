"""The autoscaler, on a model of a run in which each actor plays 100 steps a second, and takes 5 s to start."""

import math
import random
from itertools import pairwise

import pytest

from deploy.autoscaler import Autoscaler
from protocol.formats.run_folder import RunStatus
from protocol.messages import Report


class Model:
    """The learner can use `demand` steps a second, and only `cores` actors can work at once."""

    def __init__(self, count=1, most=1000, demand=math.inf, cores=math.inf, rate_limited=True, noise=0.0):
        self.demand = demand
        self.cores = cores
        self.room = 1000
        self.noise = noise
        self.rate_limited = rate_limited
        self.counts = [count]
        self.now = 0
        self.changed_at = 0
        self.random = random.Random(0)
        self.autoscaler = Autoscaler(most, rate_limited)

    def status(self):
        wanted = self.counts[-1]
        count = min(self.counts[-2:]) if self.now < self.changed_at + 5 else wanted
        supply = 100 * min(count, self.cores)
        steps = min(supply, self.demand)
        error = self.random.lognormvariate(0, self.noise)
        actor = Report("actor", rate=error * steps / max(1, count), waiting=1 - steps / max(1, supply))
        learner = Report("learner", rate=steps, waiting=1 - steps / self.demand)
        if not self.rate_limited:  # it shares the cores with the actors
            learner = Report("learner", rate=min(1, self.cores / (count + 1)))
        return RunStatus(1, actors_wanted=wanted, actors=[actor] * count, learners=[learner])

    def run(self, seconds):
        """Returns every count that the run has had."""
        for _ in range(seconds):
            self.now += 1
            if choice := self.autoscaler.choose(self.status(), self.room, self.now):
                self.counts.append(choice.actors)
                self.changed_at = self.now
        return self.counts


@pytest.mark.parametrize(
    ("model", "counts"),
    [
        ({"demand": 3150}, [1, 4, 16, 40]),
        ({"demand": 3150, "count": 200}, [200, 40]),
        ({"demand": 50, "count": 0}, [0, 1]),
        ({"demand": 3150, "most": 10}, [1, 4, 10]),
        ({"demand": 3150, "cores": 4}, [1, 4, 16, 4]),
        ({"rate_limited": False, "most": 48}, [1, 4, 16, 48]),
        ({"rate_limited": False, "cores": 2}, [1, 4, 1]),
    ],
    ids=["too few", "idle", "none", "a maximum", "few cores", "no rate limiter", "a starved learner"],
)
def test_the_count_settles_within_a_minute_and_stays(model, counts):
    run = Model(**model)
    assert run.run(70) == counts
    assert run.run(2000) == counts


def test_the_count_follows_the_hosts():
    run = Model(demand=3150, cores=4)
    assert run.run(100)[-1] == 4
    run.cores = run.room = 20
    assert run.run(100)[-1] == 20
    run.room = 6
    assert run.run(1)[-1] == 6


def test_a_limit_is_tried_again_once_the_workload_has_changed():
    run = Model(demand=3150, cores=1)
    assert run.run(100) == [1, 4, 1]
    run.cores = 0.5
    assert run.run(2000) == [1, 4, 1, 4, 1]


@pytest.mark.parametrize("cores", [6, math.inf])
def test_noisy_rates_do_not_keep_the_count_moving(cores):
    run = Model(demand=3150, cores=cores, noise=0.3)
    settled = list(run.run(600))
    assert run.run(3000) == settled and settled[-1] >= min(cores, 32)


@pytest.mark.parametrize(("slow_seconds", "removals"), [(15, 0), (50, 1)])
def test_a_learner_that_is_slow_now_and_then_does_not_keep_the_count_moving(slow_seconds, removals):
    run = Model(demand=3150)
    settled = len(run.run(100))
    for _ in range(10):
        run.demand = 1500
        run.run(slow_seconds)
        run.demand = 3150
        run.run(100)
    later = run.counts[settled - 1 :]
    assert sum(after < before for before, after in pairwise(later)) == removals
    assert later[-1] >= 32
