"""What the monitor works out from the roles' reports: the bottleneck, the actors needed, and who is silent."""

import pytest

from deploy.monitor import Silence, actors_needed, advice, bottleneck, shards_needed
from protocol.messages import Report


@pytest.mark.parametrize(
    ("busy", "learner", "actor", "named"),
    [
        (0.1, 0.0, 0.7, "learner"),
        (0.1, 0.02, 0.0, "learner"),
        (0.1, 0.6, 0.0, "actors"),
        (0.95, 0.6, 0.6, "replay"),
    ],
)
def test_the_bottleneck_is_whoever_the_others_wait_for(busy, learner, actor, named):
    assert bottleneck(busy, [Report("learner", waiting=learner)], [Report("actor", waiting=actor)]) == named


@pytest.mark.parametrize(
    ("learner_waits", "actors_wait", "needed"), [(0.75, [0, 0], 8), (0, [0.5, 0.5, 0.5, 0.5], 2), (0, [0.9], 1)]
)
def test_status_says_how_many_actors_would_keep_the_learner_busy(learner_waits, actors_wait, needed):
    actors = [Report("actor", rate=1000, waiting=waiting) for waiting in actors_wait]
    assert actors_needed([Report("learner", rate=50, waiting=learner_waits)], actors) == needed


@pytest.mark.parametrize("learner_waits", [0, 0.05, 0.09, 0.11, 0.5, 0.9])
@pytest.mark.parametrize("actors_wait", [0, 0.05, 0.3, 0.95])
def test_more_actors_are_advised_exactly_when_actors_are_the_bottleneck(learner_waits, actors_wait):
    learners, actors = [Report("learner", rate=50, waiting=learner_waits)], [Report("actor", waiting=actors_wait)] * 3
    slowest, needed = advice(0.1, learners, actors)
    assert (needed > 3) == (slowest == "actors")


def test_silence_counts_from_a_roles_last_report_and_only_for_the_process_that_sent_it():
    silence, running = Silence(), ["actor-0", "actor-1"]
    for now in (100, 109):
        assert silence.measure({"actor-0": Report("actor", rate=5)}, running, now) == {}
    assert silence.measure({}, running, 115) == {"actor-0": 15}
    silence.forget("actor-0")
    assert silence.measure({}, running, 116) == {}


@pytest.mark.parametrize(("busy", "needed"), [([0.7], None), ([0.95], 2), ([0.95, 0.9], 4), ([0.95, 0.2, 0.2], None)])
def test_more_shards_are_advised_only_when_all_are_loaded(busy, needed):
    assert shards_needed(busy) == needed
