"""`Algorithm.max_lag`, with real actors, learner and server that are stepped by hand."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import Served, Stage, turns, wait_for
from user_algorithms import config_of

from actors.actor import Actor
from learner.lag import LagBound
from learner.loop import Learner
from protocol.formats.run_folder import RunFolder
from protocol.interfaces.job import Read
from protocol.messages import GetWeights, Resize, WeightsPart
from protocol.process.role import RoleContext
from repertory import InputError
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

BATCH = 8


class Run(Stage):
    """Measures each trained unroll's lag from the server's own record of the weights, apart from the learner's."""

    def __init__(self, path, changes):
        (path / "config.toml").write_text(config_of("Twice"))
        super().__init__(path, build_experiment(read_settings(path / "config.toml", changes)))
        self.lags = []
        self.updates_of_version = {}
        self.start_learner()

    def start_learner(self):
        self.learner = Learner(self.experiment, self.role_context())
        self.learner.on_update = self.measure

    def actor(self, slot):
        return Actor(self.experiment, self.role_context(slot=slot))

    def measure(self, job, batches):
        for batch in batches.values():
            versions = batch.data["weights_version"].tolist()
            self.lags += [self.learner.updates - self.updates_of_version[version] for version in versions]

    def train(self, updates, actors, speeds=None):
        """Step the roles in a seeded random order. `speeds` gives each actor's chance of a turn."""
        random = np.random.default_rng(0)
        target = self.learner.updates + updates
        for _ in range(5000):
            info = self.client.channel.call(GetWeights()).body(WeightsPart).info
            self.updates_of_version[info.version] = info.updates
            if self.learner.updates == target:
                return
            for actor, speed in zip(actors, speeds or [0.7] * len(actors), strict=True):
                turns(int(random.random() < speed), actor)
            turns(int(random.random() < 0.3), self.learner)
        pytest.fail("the run is deadlocked")

    def skipped(self):
        return self.learner._trainer.metrics.take()["skipped_batches"]


@pytest.fixture
def start(tmp_path):
    runs = []

    def start(max_lag, changes=None):
        runs.append(Run(tmp_path, {"algorithm.max_lag": max_lag} | (changes or {})))
        return runs[-1]

    yield start
    for run in runs:
        run.server.close()


@pytest.mark.parametrize("max_lag", [0, 1, 2])
@pytest.mark.parametrize(("speeds", "environments"), [([1], 4), ([1, 1, 1], 4), ([1, 1], 3), ([1], 30)])
def test_the_bound_holds_and_no_batch_is_skipped_for_actors_of_one_speed(start, max_lag, speeds, environments):
    run = start(max_lag, {"actors.environments": environments})
    run.train(8, [run.actor(slot) for slot in range(len(speeds))], speeds)
    assert min(max_lag, 1) <= max(run.lags) <= max_lag
    means = run.learner._trainer.metrics.take()
    assert (means["skipped_batches"], means["unroll_lag"]) == (0, pytest.approx(np.mean(run.lags)))


@pytest.mark.parametrize(("speeds", "environments"), [([1, 1, 0.1], 4), ([1, 0.5], 3)])
def test_a_synchronous_run_waits_for_its_slowest_actor(start, speeds, environments):
    run = start(0, {"actors.environments": environments})
    run.train(8, [run.actor(slot) for slot in range(len(speeds))], speeds)
    assert (max(run.lags), run.skipped()) == (0, 0)


def begun(actor):
    """The actor, in the middle of an unroll."""
    while not actor._heartbeat.work:
        turns(1, actor)
    return actor


def test_the_run_goes_on_without_a_frozen_actor_and_learns_from_its_unrolls_once_they_come(start):
    run = start(1)
    frozen, other = begun(run.actor(0)), run.actor(1)
    run.train(6, [other])
    assert max(run.lags) == 1
    turns(4, frozen)
    run.train(3, [other])
    assert sum(lag >= 6 for lag in run.lags) == 4
    assert run.skipped() == 0


def test_silent_actors_that_hold_all_the_room_lose_it(start):
    run = start(1)
    silent = [begun(run.actor(slot)) for slot in range(4)]
    other = run.actor(4)
    turns(20, other)
    assert not other._heartbeat.work
    run.client.channel.call(Resize(4, 1, silent=list(range(len(silent)))))
    run.train(3, [other])


@pytest.mark.parametrize("max_lag", [0, 1])
def test_actors_take_the_copies_and_the_learner_the_batch_that_the_run_chooses(start, max_lag):
    run = start(max_lag)
    sizes = []
    run.learner.on_update = lambda _, batches: sizes.append(len(batches["unrolls"].data["reward"]))
    actors = [run.actor(0), run.actor(1)]
    run.train(2, actors)
    for copies, growth in ((1, 3), (4, 1)):
        run.client.channel.call(Resize(copies, growth))
        run.train(4, actors)
        assert [actor._heartbeat.report.copies for actor in actors] == [copies, copies]
        assert sizes[-2:] == [growth * BATCH] * 2
    assert run.skipped() == 0


def test_a_synchronous_run_plays_no_step_that_it_does_not_train_on(start):
    run = start(0)
    actors = [run.actor(slot) for slot in range(3)]
    run.train(5, actors)
    turns(50, *actors)
    assert run.status().tables["unrolls"].inserted == 6 * BATCH
    assert sum(actor._heartbeat.work for actor in actors) == 6 * BATCH * 4 + 3 * 4  # and each one's first context row


@pytest.mark.parametrize("max_lag", [0, 1, 2])
@pytest.mark.parametrize(("speeds", "environments"), [([1], 3), ([1, 1, 0.1], 5), ([1, 0.3], 16), ([1, 0.5], 30)])
def test_every_step_that_is_played_reaches_the_queue(start, max_lag, speeds, environments):
    run = start(max_lag, {"actors.environments": environments})
    actors = [run.actor(slot) for slot in range(len(speeds))]
    run.train(16, actors, speeds)
    turns(50, *actors)
    context_rows = len(actors) * environments  # one for each environment, so all of them have had a turn
    played = sum(actor._heartbeat.work for actor in actors)
    assert played == 4 * run.status().tables["unrolls"].inserted + context_rows
    assert run.skipped() == 0


def test_the_bound_holds_for_each_of_two_tasks(start):
    run = start(1, {"env.id": ["CartPole-v1", "Acrobot-v1"]})
    run.train(6, [run.actor(0), run.actor(1)], [1, 1])
    assert (max(run.lags), run.skipped()) == (1, 0)


@pytest.mark.parametrize("disconnects", [True, False], ids=["killed", "fell silent and was restarted"])
def test_the_room_of_a_lost_actor_goes_to_others(start, disconnects):
    run = start(0)
    lost, other = begun(run.actor(0)), run.actor(1)
    if disconnects:
        lost._replay.channel.close()
    run.train(4, [other] if disconnects else [other, run.actor(0)])
    assert (max(run.lags), run.skipped()) == (0, 0)


@pytest.mark.parametrize("max_lag", [0, 1])
def test_the_bound_holds_after_the_learner_returns_to_an_older_checkpoint(start, max_lag):
    run = start(max_lag)
    actors = [run.actor(0), run.actor(1)]
    run.train(5, actors, [1, 1])
    turns(3, *actors)
    run.learner._replay.channel.close()
    run.start_learner()
    assert run.learner.updates == 1
    run.train(4, actors, [1, 1])
    assert set(run.lags) <= set(range(max_lag + 1))
    assert run.skipped() > 0


def test_a_bound_without_a_queue_of_unrolls_is_refused(stage):
    staged = stage()
    staged.algorithm.max_lag = 0
    with pytest.raises(InputError, match="exactly one queue"):
        staged.experiment.max_lags()


@pytest.mark.slow
@pytest.mark.parametrize(("world", "max_lag"), [(1, 0), (2, 0), (2, 1)])
def test_the_bound_holds_on_sockets_through_restarts_of_the_server(tmp_path, world, max_lag):
    (tmp_path / "config.toml").write_text(config_of("Twice"))
    experiment = build_experiment(read_settings(tmp_path / "config.toml", {"algorithm.max_lag": max_lag}))
    served = Served(tmp_path, experiment.tables())
    folder = RunFolder(tmp_path)
    folder.logs.mkdir()
    stopping = threading.Event()
    updates_of_version = {}
    trained = []  # each unroll's update, and the version that played it

    def role_context(slot):
        return RoleContext(folder, lambda: served.link("control"), time.monotonic(), slot)

    def act(slot):
        actor = Actor(experiment, role_context(slot))
        while not stopping.is_set():
            actor.step(0.05)
            updates_of_version[actor._weights.info.version] = actor._weights.info.updates
        actor.close()

    def learn(rank):
        learner = Learner(experiment, role_context(rank), world)
        learner.on_update = lambda _, batches: trained.extend(
            (learner.updates, version) for version in batches["unrolls"].data["weights_version"].tolist()
        )
        while learner.step(0.05) and not stopping.is_set():
            pass
        learner.close()
        return learner.state()

    with ThreadPoolExecutor(world + 3) as pool:
        learners = [pool.submit(learn, rank) for rank in range(world)]
        actors = [pool.submit(act, slot) for slot in range(3)]
        try:
            for restarts in range(4):
                if restarts:
                    served.restart()
                wanted = len(trained) + 10 * BATCH
                wait_for(lambda wanted=wanted: len(trained) >= wanted, 40)
        finally:
            stopping.set()
        states = [learner.result() for learner in learners]
        for actor in actors:
            actor.result()
    served.stop()
    lags = [update - updates_of_version[version] for update, version in trained]
    assert min(lags) >= 0
    assert (np.median(lags) if max_lag else max(lags)) <= max_lag  # above 0, a thread that falls behind delivers late
    torch.testing.assert_close(states[0], states[-1], rtol=0, atol=0)


def bound_of_two_ranks():
    """A `LagBound`, and a stand-in for its channel that lists the `last_id` of each bound that is sent."""
    channel = SimpleNamespace(epoch=1, sent=[])
    channel.send = lambda request, on_reply: channel.sent.append(request.last_id)
    job = SimpleNamespace(reads={"unrolls": Read("unrolls", BATCH)})
    return LagBound("job", job, {"unrolls": 0}, channel, world=2), channel


def test_a_batch_that_comes_out_of_order_does_not_take_room_back():
    bound, channel = bound_of_two_ranks()
    for last_id in (47, 7):
        bound.used({"unrolls": last_id})
    bound.send()
    assert channel.sent == [47]


def test_a_lost_slice_is_made_up_for_however_many_batches_follow_the_restart(monkeypatch):
    monkeypatch.setattr("learner.lag.LOST_SLICE_SECONDS", -1)
    bound, channel = bound_of_two_ranks()
    bound.recover_lost_slices()
    assert channel.sent == []
    channel.epoch += 1
    bound.recover_lost_slices()
    for batch in range(1, 20):
        bound.used({"unrolls": batch * BATCH - 1})
    bound.recover_lost_slices()
    assert channel.sent == [None, None]
