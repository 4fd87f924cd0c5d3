"""`actors.short_episodes`: when a launch chooses it, and what actors then play."""

from contextlib import closing

import numpy as np
import pytest
from harness import turns

from actors.actor import Actor
from protocol.tables import Window
from repertory._launch.build import build_experiment
from repertory._launch.defaults import read_new_settings
from repertory._launch.suiting import suited_to_environment


@pytest.mark.parametrize(
    ("preset", "changes", "steps"),
    [
        ("ppo", {}, 200_000),
        ("ppo", {"stop.steps": 100_000}, 20_000),
        ("sac", {"stop.steps": 10**8}, 60_000),
        ("sac-efficient", {"stop.minutes": 5}, 10_000),
        ("ppo", {"actors.short_episodes": 0}, 0),
        ("ppo", {"algorithm.held_noise": 16}, 0),
        ("ppo", {"env.kwargs.length": 300}, 0),
        ("ppo", {"env.kwargs.length": 10**6}, 0),
        ("ppo", {"env.kwargs.terminates": True}, 0),
        ("ppo", {"env.kwargs.bonus": 10}, 0),
        ("ppo", {"env.kwargs.clock": True}, 0),
        ("ppo", {"env.kwargs.dense": False}, 0),
    ],
)
def test_it_is_chosen_where_long_episodes_only_time_out_and_are_alike_throughout(preset, changes, steps):
    changes = {"env.id": "shift:Shift", "env.history": 1, "env.kwargs.clock": False} | changes
    experiment = build_experiment(read_new_settings(preset, changes)[0])
    assert suited_to_environment(experiment, preset, changes, serial=True)[0].run.actors.short_episodes == steps


@pytest.mark.parametrize(("concurrent", "later"), [(False, {"env_steps": 1000}), (True, {"progress": 0.5})])
def test_they_are_truncated_and_not_scored_until_the_run_has_its_steps_or_is_half_over(stage, concurrent, later):
    changes = {"env.id": "shift:Shift", "actors.short_episodes": 1000, "actors.concurrent": concurrent}
    staged = stage(changes | {"replay.samples_per_insert": 0, "actors.environments": 1}, "sac")
    staged.publish(staged.algorithm.networks(), version=1)
    with closing(Actor(staged.experiment, staged.role_context())) as actor:
        while staged.status().env_steps < 1050:
            turns(1, actor)
        assert staged.status().results is None
        staged.publish(staged.algorithm.networks(), version=2, **later)
        while staged.status().results is None:
            turns(1, actor)
        assert staged.status().env_steps == pytest.approx(5 * 200 + 500, abs=30)
        following = Window((1,), mask=False)
        data = staged.sample(30_000, {"last": following, "observation": following}, ["discount"]).data
    assert set(np.ravel(data["observation"])[np.ravel(data["last"])]) == {200, 500}
    assert data["discount"].all(), "a truncated episode's value goes on"
