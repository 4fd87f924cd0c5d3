"""The resources that each role asks for."""

import pytest

from deploy.role_kinds import RoleId
from deploy.roles import RoleFactory, gpu_requests
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings


@pytest.mark.parametrize(
    ("learner", "actors", "gpus", "requests"),
    [
        ("auto", "cpu", 0, (0, 0)),
        ("auto", "cpu", 1, (1, 0)),
        ("auto", "auto", 1, (0.5, 0.1)),
        ("cpu", "cuda", 2, (0, 0.1)),
    ],
)
def test_roles_ask_ray_for_the_gpus_that_they_use(learner, actors, gpus, requests):
    settings = read_settings("dqn-cartpole", {"learner.device": learner, "actors.device": actors})
    assert gpu_requests(settings, gpus) == requests


@pytest.mark.parametrize(
    ("preset", "changes", "low_priority"),
    [
        ("dqn-cartpole", {}, True),
        ("impala-cartpole", {}, True),
        ("dqn-cartpole", {"replay.samples_per_insert": 0}, False),
    ],
)
def test_actors_take_a_lower_priority_only_beside_a_learner_that_waits_for_them(preset, changes, low_priority):
    experiment = build_experiment(read_settings(preset, changes))
    factory = RoleFactory(experiment, experiment.tables(), None, gpus=0, serial=False, profiled=False)
    spec, _ = factory.role(RoleId("actor"), role_context=None)
    assert spec.low_priority == low_priority
