"""The actor and evaluator roles, against a real replay server in this process."""

import gc
import re
import tracemalloc

import numpy as np
import pytest
import torch
from harness import metrics, turns

from actors.actor import Actor
from actors.evaluation.evaluator import Evaluator
from actors.runner import exploration_ranks, steps_between_checks
from actors.sender import MAX_UNACKNOWLEDGED
from learner.loop import Learner
from protocol.formats.checkpoint import Checkpoint
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

GREEDY = {
    "env.id": "games:Probe-v0",
    "algorithm.epsilon": 0,
    "replay.samples_per_insert": 0,
    "replay.min_size": 1,
}


def networks_that_choose(algorithm, action):
    networks = algorithm.networks().requires_grad_(False)
    networks["q"].head.bias[action] = 1000
    return networks


def test_every_actor_switches_to_new_weights_new_and_restarted_ones_too(stage):
    staged = stage(GREEDY | {"replay.capacity": 100})
    old = Actor(staged.experiment, staged.role_context())
    turns(20, old)
    assert staged.status().env_steps == 0, "no actor plays weights of its own"
    staged.publish(networks_that_choose(staged.algorithm, 0))
    turns(50, old)
    assert set(staged.sample(500).data["action"]) == {0}
    staged.publish(networks_that_choose(staged.algorithm, 1))
    for actor in (
        old,
        Actor(staged.experiment, staged.role_context(slot=1)),
        Actor(staged.experiment, staged.role_context(incarnation=(0, 1))),
    ):
        before = staged.status().env_steps
        turns(80, actor)
        batch = staged.sample(500)
        assert staged.status().env_steps > before + 100
        assert (set(batch.data["action"]), set(batch.data["weights_version"])) == ({1}, {2})


def test_an_actor_plays_on_while_acknowledgements_are_in_flight_and_waits_when_too_many_are(stage):
    staged = stage(GREEDY)
    staged.publish(staged.algorithm.networks())
    actor = Actor(staged.experiment, staged.role_context())
    turns(5, actor)
    serve, held = staged.server.handle, []
    staged.server.handle = lambda *request: held.append(request)
    turns(200, actor)
    waiting = len(held)
    turns(5000, actor)
    assert len(held) <= waiting + 1, "at most a heartbeat"
    assert sum(b"ADD_EXPERIENCE" in frames[0] for _, frames in held) == MAX_UNACKNOWLEDGED
    staged.server.handle = serve
    for request in held:
        serve(*request)
    before = staged.status().env_steps
    turns(50, actor)
    assert staged.status().env_steps > before


def test_a_closing_actor_sends_its_finished_steps(stage):
    staged = stage(GREEDY | {"algorithm.chunk_length": 100})
    staged.publish(staged.algorithm.networks())
    actor = Actor(staged.experiment, staged.role_context())
    while actor._runners[0]._steps < 12:  # two episodes of five steps and a last row
        actor.step(0.0)
    actor.close()
    assert (staged.status().env_steps, staged.status().results.episodes) == (40, 8)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("ppo", {"env.id": "Pendulum-v1"}),
        ("ppo", {"env.id": "Pendulum-v1", "actors.concurrent": True}),
        ("ppo", {"env.id": "support.simulators:NumpyReach", "env.kwargs.num_envs": 4}),
        ("ppo-self-play", {"env.id": "several_agents:Shifts"}),
        ("impala", {"env.id": "Pendulum-v1"}),
    ],
)
def test_a_closing_actor_sends_its_unfinished_unrolls(stage, preset, changes):
    staged = stage(changes | {"algorithm.unroll_length": 64, "actors.environments": 4}, preset)
    staged.publish(staged.algorithm.networks())
    if queue := staged.algorithm.bounded_queue():
        staged.bound_lag(queue, 8, 1)
    actor = Actor(staged.experiment, staged.role_context())
    while actor._heartbeat.work < 20:
        actor.step(0.01)
    played = actor._heartbeat.work - 4 * changes.get("actors.concurrent", 0)  # there the first resets count as work
    actor.close()
    assert played <= staged.status().env_steps


@pytest.mark.parametrize(("preset", "steps"), [("sac", 7), ("sac", 26), ("ppo", 8), ("ppo", 9), ("impala", 9)])
def test_a_closing_actor_leaves_no_step_behind(stage, preset, steps):
    """Nine steps fill an unroll and begin the next, for which a PPO actor has no room yet."""
    changes = {"env.id": "Pendulum-v1", "actors.environments": 4}
    staged = stage(changes | ({} if preset == "sac" else {"algorithm.unroll_length": 8}), preset)
    staged.publish(staged.algorithm.networks())
    if queue := staged.algorithm.bounded_queue():
        staged.bound_lag(queue, 2, 1)
    actor = Actor(staged.experiment, staged.role_context())
    while actor._heartbeat.work < 4 * steps:
        actor.step(0.01)
    actor.close()
    assert staged.status().env_steps == 4 * steps


@pytest.mark.parametrize(
    ("preset", "changes", "steps"),
    [
        ("alphazero-tic-tac-toe", {}, 1),
        ("impala-cartpole", {}, 4),
        ("dqn-cartpole", {"replay.samples_per_insert": 0}, 4),
        ("dqn-cartpole", {}, 25),
        ("ppo", {"env.id": "CartPole-v1"}, 25),
    ],
)
def test_an_actor_asks_for_weights_more_often_in_a_search_or_where_nothing_bounds_the_lag(preset, changes, steps):
    assert steps_between_checks(build_experiment(read_settings(preset, changes)).algorithm()) == steps


def test_no_two_environments_share_an_exploration_rank():
    places = np.concatenate([exploration_ranks(slot, 16) for slot in range(100)])
    assert len(set(places)) == 1600
    assert exploration_ranks(0, 4).tolist() == [0, 0.25, 0.5, 0.75]
    assert places.max() < 1


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.slow
def test_the_measured_ratio_stays_within_a_tenth(stage, count):
    staged = stage({"replay.samples_per_insert": 4})
    actors = [Actor(staged.experiment, staged.role_context(slot=slot)) for slot in range(count)]
    turns(800, Learner(staged.experiment, staged.role_context()), *actors)
    table = staged.status().tables["steps"]
    assert table.sampled / table.inserted == pytest.approx(4, rel=0.1)


def test_acting_changes_no_batch_norm_buffer_and_publishing_and_target_sync_copy_them(stage):
    staged = stage({"algorithm.name": "plugins:Normalised", "algorithm.target_period": 10})
    learner, actor = Learner(staged.experiment, staged.role_context()), Actor(staged.experiment, staged.role_context())
    while learner._context.updates < 20:
        turns(1, actor, learner)
    published = learner._networks["q"].body.batch_norm.running_mean.clone()
    turns(100, actor)
    assert published.any()
    assert torch.equal(actor._weights.networks["q"].body.batch_norm.running_mean, published)
    turns(1, learner)
    assert torch.equal(learner._jobs["q"].state["target"].body.batch_norm.running_mean, published)


@pytest.mark.slow
def test_a_thousand_publish_and_reload_cycles_keep_memory_and_disk_bounded(stage, monkeypatch):
    monkeypatch.setattr("protocol.settings.LearnerSettings.prefetch", 1)  # so that every update is published
    changes = {
        "learner.publish_every": 1,
        "algorithm.chunk_length": 1,
        "replay.samples_per_insert": 0,
    }
    staged = stage(changes | {"replay.capacity": 200, "learner.log_seconds": 0.1, "learner.checkpoint_seconds": 0.05})
    learner, actor = Learner(staged.experiment, staged.role_context()), Actor(staged.experiment, staged.role_context())
    turns(200, actor, learner)
    tracemalloc.start()
    turns(1050, actor, learner)
    gc.collect()
    # A path interns its parts, which may happen to resize the whole process's table of such strings.
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/pathlib.py")])
    grown = sum(trace.size for trace in kept.traces)
    tracemalloc.stop()
    assert actor._weights.info.version > 1000
    assert grown < 400_000
    assert len(list(staged.folder.checkpoints.iterdir())) <= 12


def test_the_evaluator_keeps_to_its_share_and_a_restarted_one_keeps_best(stage):
    staged, now = stage(GREEDY | {"evaluation.share": 0.1}), [0]
    Learner(staged.experiment, staged.role_context())

    def evaluate(action, first_update):
        evaluator = Evaluator(staged.experiment, staged.role_context(clock=lambda: now[0]))
        networks = networks_that_choose(staged.algorithm, action)
        for now[0] in range(500):
            staged.publish(networks, updates=first_update + now[0])
            evaluator.step(0.0)

    evaluate(1, 1)
    played = metrics(staged.folder.path, "evaluation")
    assert played[0]["step"] == 0
    assert 4 <= len(played) <= 5, "five steps each, and ten for each challenge of the best, in a tenth of 500"
    evaluate(0, 1000)
    assert metrics(staged.folder.path, "evaluation")[-1]["mean_return"] == 0
    assert Checkpoint.read(staged.folder.checkpoint("best")).counters.score == 5
    log = (staged.folder.path / "learner.log").read_text()
    assert re.search(
        r"Evaluation after \d+ updates: 5\S* ± 0\S* over \d+ episodes; on 2 fresh .* checkpoints/best\n", log
    )
    assert re.search(r"Evaluation after 1,\d+ updates: 0\S* ± 0\S* over \d+ episodes\n", log)
