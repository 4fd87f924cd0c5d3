"""Runs of several tasks: shared layers, the joint update, and separate tables, logs and scores."""

import copy
import json
import time

import numpy as np
import pytest
import torch
from harness import SMALL_IMPALA, command, metrics, small_experiment, train_small, turns

import repertory
from actors.actor import Actor
from deploy.placement import Placement
from learner.loop import Learner
from learner.update import TrainingContext
from protocol.formats.checkpoint import Checkpoint
from protocol.tables import Batch
from repertory._api.evaluation import evaluate
from repertory._commands.fit import fit
from repertory._launch.resume import prepare_resume

PROBE, MASKED, AIM = "games:Probe-v0", "games:Masked-v0", "games:Aim-v0"
NOISE = {"games:Noise-v0": {"shape": [4], "dtype": "float32"}}
CATEGORICAL = {"algorithm.categorical": True, "algorithm.prioritized": True, "algorithm.value_max": 5}


def test_tasks_share_every_layer_that_their_spaces_allow_and_it_is_stored_once():
    experiment = small_experiment({"env.id": [PROBE, MASKED, AIM], "algorithm.hidden": [8, 8]}, "impala-cartpole")
    networks = experiment.networks()
    probe, masked, aim = (task["network"] for task in networks.values())
    assert probe.body.dense2 is masked.body.dense2 is aim.body.dense2
    assert probe.body.dense1 is aim.body.dense1 is not masked.body.dense1
    assert probe.logits is not masked.logits and aim.logits is None
    assert len(networks.state_dict()) == len(list(networks.parameters()))
    other = experiment.networks()
    other.load_state_dict(networks.state_dict())
    torch.testing.assert_close(list(other.parameters()), list(networks.parameters()))


@pytest.mark.parametrize(
    ("preset", "changes"), [("impala-cartpole", {}), ("dqn-cartpole", {"algorithm.categorical": True})]
)
def test_the_summed_gradients_of_tasks_equal_those_of_the_joined_batch(stage, preset, changes):
    """The batches differ in size, so that a plain mean of the tasks' losses would fail."""
    changes = changes | {"learner.max_grad_norm": 0}
    staged = stage(changes | {"env.id": ["CartPole-v1", "games:Noise-v0"], "env.task_kwargs": NOISE}, preset)
    networks = staged.experiment.networks()
    staged.publish(networks)
    turns(60, Actor(staged.experiment, staged.role_context()))
    alone = copy.deepcopy(networks["CartPole-v1"])
    (joint,) = staged.experiment.jobs(networks).values()
    (single,) = small_experiment(changes, preset).jobs(alone).values()
    batches = staged.batches(joint)
    first, second = batches.values()
    second.data = {name: column[:3] for name, column in second.data.items()}
    second.ids = second.ids[:3]
    data = {name: torch.cat([first.data[name], second.data[name]]) for name in first.data}
    joined = Batch(data, {}, None, np.append(first.ids, second.ids), 0)
    for job, given in ((joint, batches), (single, dict.fromkeys(single.reads, joined))):
        TrainingContext(staged.experiment.run.learner, torch.device("cpu")).run(job, given)
    gradients = [[parameter.grad for parameter in module.parameters()] for module in (networks, alone)]
    assert all(gradient.any() for gradient in gradients[1])
    torch.testing.assert_close(*gradients)
    assert {int(state["step"]) for state in joint.state["adam"].state.values()} == {1}


def test_a_task_below_min_size_holds_the_learner_and_only_the_other_task_pauses(stage):
    staged = stage({"env.id": [PROBE, MASKED]})
    learner = Learner(staged.experiment, staged.role_context())
    actor = Actor(staged.experiment, staged.role_context())
    late = actor._players[1].runners.pop()
    turns(300, actor, learner)
    ahead, behind = staged.status().tables.values()
    assert (learner._context.updates, behind.inserted) == (0, 0) and ahead.credit <= 0
    actor._players[1].runners.append(late)
    turns(20, actor)
    assert [table.inserted > 0 for table in staged.status().tables.values()] == [True, True]
    assert next(iter(staged.status().tables.values())).inserted == ahead.inserted
    turns(60, actor, learner)
    assert learner._context.updates > 0


@pytest.mark.slow
def test_one_actor_teaches_a_distributional_dqn_two_tasks_that_are_logged_and_loaded_apart(tmp_path):
    changes = {"env.id": [PROBE, MASKED], "algorithm.hidden": [32, 32], "algorithm.n_step": 1, "algorithm.gamma": 0}
    more = {"stop.updates": 300, "learner.batch_size": 32, "learner.learning_rate": 0.01, "algorithm.epsilon": 1}
    run = train_small(tmp_path / "run", CATEGORICAL | changes | more)
    for kind, value in (("learner", "loss"), ("evaluation", "std_return")):
        assert [row["task"] for row in metrics(run, kind) if value in row][-2:] == [PROBE, MASKED]
    assert f"  {MASKED} | return " in (run.path / "learner.log").read_text()
    scores = json.loads(command("eval", run.path, "--json").stdout)
    assert scores["tasks"][PROBE]["mean_return"] == 5 and scores["tasks"][MASKED]["mean_return"] > 3.5
    assert evaluate(run.path, "latest", 5, 0, task=PROBE)["mean_return"] == 5
    assert repertory.load(run, task=MASKED).act([0, 0, 1, 1, 1], [0, 0, 1, 1]) == 3
    for task, cause in ((None, "several tasks"), ("games:Prob-v0", "Did you mean 'games:Probe-v0'")):
        with pytest.raises(repertory.InputError, match=cause):
            repertory.load(run, task=task)

    prepare_resume(run, {"stop.updates": 303}, None, time.monotonic()).supervise(Placement(serial=True))
    state = Checkpoint.read(run.path / "checkpoints/latest").state
    assert {int(step) for name, step in state.items() if name.endswith("/step")} == {303}
    fit(run.path, 1, tmp_path / "fitted", {})
    assert repertory.load(tmp_path / "fitted", task=PROBE).act([0]) == 1


@pytest.mark.slow
def test_impala_learns_a_discrete_and_a_continuous_task_at_once(tmp_path):
    changes = {
        "env.id": [PROBE, AIM],
        "algorithm.gamma": 0,
        "algorithm.reward_scale": 1,
        "actors.environments": 16,
        "stop.updates": 200,
        "algorithm.drift_penalty": 0.5,
    }
    settings = (
        SMALL_IMPALA
        | changes
        | {"learner": {"batch_size": 16, "learning_rate": {"start": 0.01, "over": 1}, "publish_every": 2}}
    )
    repertory.train("impala-cartpole", out=tmp_path, settings=settings, serial=True)
    scores = evaluate(tmp_path, "latest", 50, 0)["tasks"]
    assert scores[PROBE]["mean_return"] == 5 and scores[AIM]["mean_return"] > -0.5


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"id": [PROBE, PROBE]}, "too alike"),
        ({"id": []}, "length >= 1"),
        ({"id": [PROBE, "openspiel:tic_tac_toe"]}, "board game"),
        ({"id": [PROBE, AIM]}, "Aim-v0' has Box actions"),
        ({"id": [PROBE, MASKED], "task_kwargs": {"games:Probe": {}}}, "Did you mean 'games:Probe-v0'"),
    ],
)
def test_a_list_that_cannot_work_is_refused(tmp_path, env, cause):
    with pytest.raises(repertory.InputError, match=cause):
        train_small(tmp_path, {"env": env})
