"""Data-parallel learners as threads, with real Gloo and a real server. tests/deploy runs them as processes."""

import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import zmq
from boards import tiny_algorithm
from harness import Served, Stage, experiment_of, small_experiment, turns, wait_for
from zmq.utils.monitor import recv_monitor_message

from actors.actor import Actor
from learner.group import Group
from learner.loop import Learner
from learner.meeting_store import MeetingStore
from protocol.errors import PeerLostError
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.run_folder import RunFolder
from protocol.process.role import RoleContext
from protocol.settings import LearnerSettings
from protocol.transport.access import KeyPair, Meeting

UPDATES = LearnerSettings.prefetch  # so that all batches are drawn before an update changes a priority
USUAL = {
    "stop.updates": UPDATES,
    "replay.samples_per_insert": 0,
    "learner.precision": "float32",
}
# A large epsilon makes Adam's step proportional to the gradient, so that one which is wrong by a factor shows.
PLAIN = USUAL | {"algorithm.adam_epsilon": 1, "learner.learning_rate": 0.5, "learner.max_grad_norm": 0}
MANCALA = USUAL | {"env.id": "openspiel:mancala", "learner.max_grad_norm": 0.1}


def stored_run(path, experiment):
    """Make a run folder with an untrained checkpoint, and with replay that an actor has filled."""
    path.mkdir()
    staged = Stage(path, experiment)
    Learner(experiment, staged.role_context())
    staged.server.close()
    staged.open()  # drops the requests that this learner left in flight
    staged.publish(experiment.networks())
    turns(150, Actor(experiment, staged.role_context()))
    staged.server.close()
    staged.folder.logs.mkdir()
    return path


def train_copy(source, experiment, world):
    """Train a copy of the run on `world` ranks. Returns each rank's weights, and the last checkpoint."""
    path = shutil.copytree(source, source.with_name(f"world-{world}"))
    served = Served(path, experiment.tables())

    def rank(slot):
        learner = Learner(
            experiment, RoleContext(RunFolder(path), lambda: served.link("control"), time.monotonic(), slot), world
        )
        while learner.step(0.01):
            pass
        learner.close()
        return learner._networks.state_dict()

    try:
        with ThreadPoolExecutor(world) as pool:
            return list(pool.map(rank, range(world))), Checkpoint.read(path / "checkpoints/latest")
    finally:
        served.stop()


@pytest.mark.parametrize(
    "build",
    [
        lambda: small_experiment(PLAIN | {"algorithm.prioritized": True}),
        lambda: small_experiment(PLAIN | {"algorithm.lstm": 4}, "impala-cartpole"),
        lambda: small_experiment(PLAIN | {"env.id": ["games:Masked-v0", "games:Noise-v0"]}),
        lambda: experiment_of(tiny_algorithm(MANCALA)),
    ],
    ids=["dqn", "impala", "two tasks", "alphazero"],
)
def test_two_ranks_with_half_a_batch_each_end_on_the_weights_of_one(tmp_path, monkeypatch, build):
    monkeypatch.setattr("learner.write_back.WriteBack.send", lambda _: None)  # new priorities would race the next draws
    monkeypatch.setattr("repertory.algorithms.impala.QUEUE_BATCHES", 20)
    experiment = build()
    source = stored_run(tmp_path / "source", experiment)
    [one], _ = train_copy(source, experiment, world=1)
    [first, second], saved = train_copy(source, experiment, world=2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, one, rtol=1e-3, atol=1e-4)
    untrained = Checkpoint.read(source / "checkpoints/latest").networks
    assert max((first[name] - untrained[name]).abs().max() for name in first) > 5e-3
    assert saved.counters.updates == UPDATES
    torch.testing.assert_close(saved.networks, dict(first), check_stride=False)


@pytest.mark.parametrize(
    "build",
    [
        lambda: small_experiment(USUAL | {"algorithm.whole_episodes": True, "replay.min_size": 9}, "impala-cartpole"),
        lambda: experiment_of(
            tiny_algorithm(MANCALA | {"algorithm.sweep": True, "replay.capacity": 501, "stop.updates": 80})
        ),
        lambda: experiment_of(
            tiny_algorithm(USUAL | {"algorithm.large_body": "mlp", "stop.updates": 40}, "mpv-connect-four")
        ),
        lambda: experiment_of(tiny_algorithm(USUAL, "muzero-tic-tac-toe")),
    ],
    ids=["whole episodes", "sweeps", "two jobs", "muzero"],
)
def test_ranks_stay_equal_on_uneven_batches_and_for_every_kind_of_job(tmp_path, build):
    experiment = build()
    (first, second), saved = train_copy(stored_run(tmp_path / "source", experiment), experiment, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert saved.counters.updates >= experiment.run.stop.updates


def test_a_rank_with_a_batch_still_gives_a_restarted_server_its_weights_while_it_waits_for_one_without(tmp_path):
    changes = {"algorithm.whole_episodes": True, "replay.min_size": 1, "actors.environments": 1}
    experiment = small_experiment(changes | {"env.id": "games:Probe-v0"}, "impala-cartpole")
    staged = Stage(tmp_path, experiment)
    staged.publish(experiment.networks())
    turns(10, Actor(experiment, staged.role_context()))
    staged.server.close()
    staged.folder.logs.mkdir()
    served = Served(tmp_path, experiment.tables())
    role_contexts = [
        RoleContext(staged.folder, lambda: served.link("control"), time.monotonic(), slot) for slot in range(2)
    ]
    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(lambda role_context: Learner(experiment, role_context, 2), role_contexts))

        def step():
            return all(pool.map(lambda rank: rank.step(0.01), ranks))

        wait_for(lambda: step() and list(ranks[0]._batches.ready_jobs.values()) == [6])
        served.restart()
        wait_for(lambda: step() and served.server._weights.version, 30)
        assert ranks[0]._context.updates == 0
        list(pool.map(Learner.close, ranks))
    served.stop()


def listening():
    return {one.laddr for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN}


def test_ranks_listen_on_loopback_whatever_interface_the_shell_names(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    before = listening()
    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(lambda rank: Group(tmp_path / "store", rank, 2, torch.device("cpu")), range(2)))
    assert [address.ip for address in listening() - before] == ["127.0.0.1"] * len(groups)


def free_meeting():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return Meeting(f"127.0.0.1:{free.getsockname()[1]}", KeyPair.generate())


@pytest.mark.parametrize("knows_public_key", [False, True], ids=["no key", "another key"])
def test_a_client_without_the_meetings_key_is_not_let_in(knows_public_key):
    meeting = free_meeting()
    store = MeetingStore(meeting, serve=True, timeout=timedelta(seconds=60))
    store.set("address", "ours")
    with zmq.Context() as context, context.socket(zmq.REQ) as other:
        other.linger = 0
        if knows_public_key:
            other.curve_publickey, other.curve_secretkey = zmq.curve_keypair()
            other.curve_serverkey = meeting.keys.public.encode()
        refusals = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_DISCONNECTED
        with other.get_monitor_socket(refusals | zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            other.connect(f"tcp://{meeting.address}")
            assert recv_monitor_message(monitor)["event"] & refusals
            other.disable_monitor()
    assert store.get("address") == b"ours"


def test_ranks_meet_at_an_address_whichever_comes_first():
    meeting = free_meeting()
    with ThreadPoolExecutor(3) as pool:
        groups = list(pool.map(lambda rank: Group(meeting, rank, 3, torch.device("cpu")), (2, 1, 0)))
        assert list(pool.map(Group.gather, groups, [[2], [1], [0]])) == [[[0], [1], [2]]] * 3


def test_a_rank_that_has_gone_is_an_error_and_no_hang(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(lambda rank: Group(tmp_path / "store", rank, 2, torch.device("cpu")), range(2)))
        assert list(pool.map(Group.gather, groups, [[1], [2]])) == [[[1], [2]]] * 2
    groups.pop()
    with pytest.raises(PeerLostError):
        groups[0].all_reduce([torch.ones(3)])
