"""`env.instances`: a simulator in another process, which takes one client, and sometimes drops or hangs."""

import pytest
from support.rig import running_rig

import repertory
from protocol.errors import InputError, RunError

SMALL_SAC = {
    "algorithm.hidden": [8],
    "algorithm.critic_hidden": [8],
    "replay.min_size": 200,
    "replay.samples_per_insert": 1,
    "learner.batch_size": 16,
    "learner.publish_every": 5,
    "evaluation.episodes": 1,
    "evaluation.share": 0.5,
    "stop.steps": 2000,
}


@pytest.mark.parametrize("serial", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_training_and_evaluation_take_turns_through_drops_and_hangs(tmp_path, capfd, serial):
    with running_rig("Pendulum-v1", drops=1 / 1500, hangs=1 / 2500) as rig:
        settings = SMALL_SAC | rig.settings | {"env.instances": 1, "patience": 2}
        run = repertory.train("sac", out=tmp_path, settings=settings, serial=serial)
        counts = rig.counts
    status = run.status()
    assert (status["state"], status["restarts"], counts["second_clients"]) == ("finished", {}, 0)
    assert counts["drops"] and counts["hangs"]
    assert len({row["step"] for row in run.metrics("evaluation")}) >= 3
    assert (run.path / "checkpoints/best").exists()
    assert capfd.readouterr().out.startswith("This run will keep at most 1 instance of support.rig:Client open")


def test_a_score_ends_a_run_that_takes_turns(tmp_path):
    with running_rig("Pendulum-v1") as rig:
        settings = SMALL_SAC | rig.settings | {"env.instances": 1, "stop.score": -2000, "evaluation.full_episodes": 2}
        run = repertory.train("sac", out=tmp_path, settings=settings, serial=True)
        assert rig.counts["clients"] == 1
    assert "reached stop.score" in run.status()["reason"]


def test_a_second_copy_that_cannot_be_opened_names_the_setting(tmp_path):
    with running_rig("Pendulum-v1") as rig, pytest.raises(RunError, match=r"set env\.instances = 1"):
        repertory.train("sac", out=tmp_path, settings=SMALL_SAC | rig.settings, serial=True)


def test_more_actors_than_instances_are_refused(tmp_path):
    with pytest.raises(InputError, match="would open 2"):
        repertory.train(env="CartPole-v1", out=tmp_path, actors=2, settings={"env.instances": 1})
