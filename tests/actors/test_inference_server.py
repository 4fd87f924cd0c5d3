import threading
from contextlib import closing

import numpy as np
import pytest
import torch
from harness import wait_for

import repertory
from actors.inference_server import InferenceServer
from deploy.roles import serves_act
from protocol.errors import InputError
from protocol.messages import Act
from protocol.transport import wire
from protocol.transport.access import Access, Keys, free_address
from protocol.transport.channel import Channel
from protocol.transport.link import SocketLink
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

OUTSIDE = {"env.id": "Repertory/Outside-v0", "env.kwargs": {"observation": [3], "actions": 4, "masked": True}}
SEEN, LEGAL = np.zeros((2, 3), np.float32), np.ones((2, 4), bool)


@pytest.fixture
def served(stage):
    """A stage, its inference server, and a function that opens a channel to that server."""
    stage = stage(OUTSIDE | {"algorithm.prioritized": True})
    path = stage.folder.path
    address = free_address(path, "act")
    Keys.of(path).grant(path, stage.server.address, act=address)
    with closing(InferenceServer(stage.experiment, stage.role_context(), address)) as service:
        yield stage, service, lambda: Channel(SocketLink(address, Access.read(path / "connection.json")))


def favouring(algorithm, action):
    networks = algorithm.networks()
    networks["q"].head.bias.data[action] = 100
    return networks


def serve_until_answered(service, channels, tickets):
    def answered():
        service.step(0.01)
        for channel in channels:
            channel.poll()
        return all(ticket.answered() for ticket in tickets)

    wait_for(answered)


def ask(service, channel, arrays, **body):
    ticket = channel.send(Act(**body), arrays)
    serve_until_answered(service, [channel], [ticket])
    return ticket.result()


def test_callers_wait_for_the_first_weights_then_share_one_pass_and_each_gets_its_own_rows(served, monkeypatch):
    stage, service, connect = served
    networks, channels = stage.algorithm.networks(), [connect() for _ in range(3)]
    seen = [np.random.default_rng(rows).normal(size=(rows, 3)).astype(np.float32) for rows in (1, 2, 5)]
    tickets = [
        channel.send(Act(), {"observation": own, "legal": np.ones((len(own), 4), bool)})
        for channel, own in zip(channels, seen, strict=True)
    ]
    for _ in range(100):
        service.step(0.0)
        assert not any(channel.poll(0.003) for channel in channels)
    policy, passes = type(stage.algorithm).policy, []
    monkeypatch.setattr(type(stage.algorithm), "policy", lambda *given: passes.append(1) or policy(*given))
    stage.publish(networks)
    serve_until_answered(service, channels, tickets)
    assert len(passes) == 1
    for ticket, own in zip(tickets, seen, strict=True):
        values, arrays = networks["q"](torch.from_numpy(own)[:, None])[..., 0].detach().numpy(), ticket.result().arrays
        assert arrays["column/q_taken"] == pytest.approx(values[np.arange(len(own)), arrays["action"]], abs=1e-5)


def test_actions_follow_the_newest_weights_and_the_mask(served):
    stage, service, _ = served
    stopping = threading.Event()

    def loop():
        while not stopping.is_set():
            stage.server.step(0.001)
            service.step(0.001)

    stage.publish(favouring(stage.algorithm, 1))
    thread = threading.Thread(target=loop)
    thread.start()
    try:
        with repertory.connect(stage.folder.path / "connection.json") as run:
            assert run.act(SEEN, LEGAL, explore=False).action.tolist() == [1, 1]
            assert run.act(SEEN, [[1, 1, 0, 0], [0, 0, 1, 0]], explore=False).action.tolist() == [1, 2]
            assert set(run.act(np.zeros((300, 3)), np.tile([1, 0, 1, 1], (300, 1))).action) == {0, 2, 3}
            stopping.set()
            thread.join()
            stopping.clear()
            stage.publish(favouring(stage.algorithm, 3))
            thread = threading.Thread(target=loop)
            thread.start()
            acted = wait_for(lambda: (acted := run.act(SEEN, LEGAL, explore=False)).weights_version == 2 and acted)
            assert acted.action.tolist() == [3, 3]
    finally:
        stopping.set()
        thread.join()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"observation": SEEN}, "'legal' is missing"),
        ({"observation": SEEN[:, :2], "legal": LEGAL}, r"\(2, 3\) was expected"),
        ({"observation": SEEN, "legal": LEGAL[:1]}, r"\(2, 4\) was expected"),
        ({"observation": SEEN, "legal": SEEN[:, [0] * 4]}, "bool was expected"),
        ({"observation": np.full((2, 3), 1e300), "legal": LEGAL}, "not a finite float32"),
        ({"observations": SEEN}, "Did you mean 'observation'"),
        ({"observation": np.zeros((4097, 3), np.float32)}, "from 1 to 4,096"),
        ({}, "from 1 to 4,096"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_is_served(served, arrays, message):
    stage, service, connect = served
    stage.publish(stage.algorithm.networks())
    with closing(connect()) as channel:
        with pytest.raises(InputError, match=message):
            ask(service, channel, arrays)
        reply = ask(service, channel, {"observation": SEEN, "legal": LEGAL})
        assert (reply.arrays["action"].dtype, reply.header.version) == (np.int32, wire.VERSION)


def test_a_search_is_not_served():
    assert not serves_act(build_experiment(read_settings("muzero-cartpole", {"actors.count": 0})))
    with pytest.raises(InputError, match="does not search"):
        serves_act(build_experiment(read_settings("muzero-cartpole", {"actors.serve_act": True})))
