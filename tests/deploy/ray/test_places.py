"""Which hosts the learners go to, and which actors move when hosts are uneven."""

from collections import Counter

import pytest

from deploy.backend import RoleSpec
from deploy.ray.balance import Crowding, moves
from deploy.ray.places import NODE_LABEL, Node, learner_request
from deploy.role_kinds import RoleId
from protocol.errors import InputError


def node(name, gpus, takes_learners=None, trusts_network=True):
    return Node(name, gpus, 0, True, takes_learners, trusts_network)


@pytest.mark.parametrize(
    ("gpus", "head", "others", "hosts"),
    [
        (0, 0, [node("a", 8)], ["head", "head", "head"]),
        (0, 0, [node("a", 0), node("b", 0, True)], ["b", "head", "b"]),
        (1, 4, [node("a", 8)], ["head", "head", "head"]),
        (1, 2, [node("a", 8, False), node("b", 0), node("c", 1)], ["head", "c", None]),
        (1, 4, [node("a", 8), node("b", 1, True)], ["b", "head", "head"]),
    ],
    ids=["no label", "a label", "enough GPUs on the head", "too few GPUs", "a label and GPUs"],
)
def test_later_learners_go_where_labels_or_else_gpus_say(gpus, head, others, hosts):
    specs = [RoleSpec(RoleId("learner", rank), gpus=gpus, group_size=4) for rank in (1, 2, 3)]
    requests = [learner_request(spec, node("head", head), others) for spec in specs]
    assert [request and request.labels[NODE_LABEL] for request in requests] == hosts


@pytest.mark.parametrize(
    ("actors", "room", "arrivals"),
    [
        ("aaaaaabbbbbb", {"a": 9, "b": 9, "c": 9}, {"c": 4}),
        ("aaaaaabbbbbb", {"a": 9, "b": 9, "c": 1}, {"c": 1}),
        ("aaaaaaa", {"a": 9, "b": 9, "c": 9}, {"b": 2, "c": 2}),
        ("aab", {"a": 9, "b": 9}, {}),
    ],
)
def test_actors_move_to_a_host_until_it_has_its_share_or_is_full(actors, room, arrivals):
    host_of = {RoleId("actor", slot): host for slot, host in enumerate(actors)}
    moved = moves(host_of, room)
    assert Counter(moved.values()) == arrivals
    assert moves(host_of | moved, room) == {}


def test_a_host_is_full_only_once_actors_stop_arriving_and_is_tried_again_later():
    crowding, room = Crowding(), {"a": 20, "b": 20}
    crowding.record_arrival("a", now=50)
    assert not crowding.overdue("a", moved_at=0, now=100)
    assert crowding.overdue("b", moved_at=0, now=100)
    assert crowding.overdue("a", moved_at=0, now=111)
    crowding.record_full("a", 9, now=111)
    assert crowding.limit(room, now=700) == {"a": 9, "b": 20}
    assert crowding.limit(room, now=712) == room


@pytest.mark.parametrize(
    ("gpus", "others"),
    [(0, [node("a", 0, True)]), (1, [node("a", 8)]), (1, [])],
    ids=["a label", "GPUs", "no host yet"],
)
def test_learners_leave_the_head_only_on_a_trusted_network(gpus, others):
    spec = RoleSpec(RoleId("learner", 1), gpus=gpus, group_size=2)
    with pytest.raises(InputError, match="trusted_network = true"):
        learner_request(spec, node("head", 1, trusts_network=False), others)
    assert learner_request(spec, node("head", 2, trusts_network=False), [node("a", 8)]).labels[NODE_LABEL] == "head"
