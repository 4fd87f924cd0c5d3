"""What each role asks Ray for: on which nodes it may run, and how much of a GPU it gets."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from deploy.backend import RoleSpec
from deploy.ray.setup import ACTORS_LABEL, LEARNERS_LABEL, TRUSTED_LABEL, is_loopback
from protocol.errors import InputError

NODE_LABEL = "ray.io/node-id"
ROUNDING = 1e-6  # tolerance for sums of GPU shares
UNTRUSTED = (
    "Learners on several hosts talk through Gloo and NCCL, which neither authenticate nor encrypt. "
    "If you trust everyone who can reach the hosts"
)


@dataclass(frozen=True)
class Node:
    """A live Ray node, and the resources that it offers in all."""

    id: str
    gpus: float
    memory: float
    takes_actors: bool
    takes_learners: bool | None = None  # None if it has no label that says so
    trusts_network: bool = False
    cores: float = 0.0


@dataclass(frozen=True)
class Request:
    """A share of a GPU, and a Ray label selector for the nodes on which a role may run."""

    gpus: float = 0.0
    labels: dict[str, str] = field(default_factory=dict)
    seat: int = 0  # tells apart the learners of one node


def actor_request(spec: RoleSpec, nodes: Sequence[Node]) -> Request | None:
    """Choose an actor's request from the GPUs of the hosts that take actors. None while none suits `spec.device`."""
    hosts = sorted((node for node in nodes if node.takes_actors), key=lambda node: node.id)
    anywhere = {ACTORS_LABEL: "!no"}
    if spec.device == "cpu":
        return Request(0.0, anywhere)
    index = int(spec.device.partition(":")[2] or 0)
    with_gpu = [host for host in hosts if host.gpus > index]
    ids = ",".join(host.id for host in with_gpu)
    if not with_gpu:
        return Request(0.0, anywhere) if spec.device == "auto" and hosts else None
    if spec.device.startswith("cuda:"):
        return Request(0.0, anywhere | {NODE_LABEL: f"in({ids})"})
    # Ray has no request for a GPU "if the host has one", so `auto` assigns slots to hosts round-robin.
    if spec.device == "auto" and hosts[spec.role.slot % len(hosts)] not in with_gpu:
        return Request(0.0, anywhere | {NODE_LABEL: f"!in({ids})"})
    return Request(spec.gpus, anywhere)


def learner_request(spec: RoleSpec, head: Node, others: Sequence[Node]) -> Request | None:
    """Choose the node of a learner after the first, which is on the head. None while there are too few GPUs.

    Nodes that are labelled for learners take turns with the head. Without any, the learners fill the head's GPUs, and
    then those of the other nodes. Learners that use no GPU then stay on the head. Unless the head trusts its
    network, a learner that would need another node is refused.
    """
    if labelled := [node for node in others if node.takes_learners]:
        turns = range(spec.group_size)
        seats = [(node, turn) for turn in turns for node in (head, *labelled) if not spec.gpus or turn < node.gpus]
    elif spec.gpus:
        allowed = [head, *(node for node in others if node.takes_learners is None)]
        seats = [(node, gpu) for node in allowed for gpu in range(int(node.gpus))]
    else:
        seats = [(head, rank) for rank in range(spec.group_size)]
    if not head.trusts_network and (spec.role.slot >= len(seats) or seats[spec.role.slot][0] != head):
        raise InputError(
            f"{spec.role.name} would run on another host than the first learner. {UNTRUSTED}, set "
            "trusted_network = true in the cluster file, or start this host's node with `cluster node "
            f"--trusted-network` or the Ray label {TRUSTED_LABEL}=yes. Otherwise lower learner.count"
        )
    if spec.role.slot >= len(seats):
        return None
    node, seat = seats[spec.role.slot]
    return Request(spec.gpus, {NODE_LABEL: node.id}, seat)


class Scheduler:
    """Turns role specs into Ray's scheduling options. `home` is the id of the supervisor's node.

    A role other than an actor keeps its share of a GPU for the whole run, in a placement group. Otherwise Ray would
    give the share of a dead learner to a pending actor, and the learner could never return.
    """

    def __init__(self, ray: Any, home: str) -> None:
        self._ray = ray
        self._home = home
        self._groups: dict[tuple[str, str, int], Any] = {}  # by node, kind of role and seat
        self._reserved_gpus: defaultdict[str, float] = defaultdict(float)  # by node
        self._unconfirmed: dict[Any, str] = {}  # placement groups that Ray has not created yet, with their nodes
        self.nodes: dict[str, Node] = {}  # oldest first, so that a new node moves no learner
        self.refresh()

    def refresh(self) -> None:
        """Ask Ray which nodes are alive, and which placement groups it has created."""
        alive = {
            node["NodeID"]: Node(
                node["NodeID"],
                node["Resources"].get("GPU", 0),
                node["Resources"].get("memory", 0),
                node["Labels"].get(ACTORS_LABEL) != "no",
                {"yes": True, "no": False}.get(node["Labels"].get(LEARNERS_LABEL)),
                node["Labels"].get(TRUSTED_LABEL) == "yes" or is_loopback(node["NodeManagerAddress"]),
                node["Resources"].get("CPU", 0),
            )
            for node in self._ray.nodes()
            if node["Alive"]
        }
        self.nodes = {name: node for name, node in (self.nodes | alive).items() if name in alive}
        table = self._ray.util.placement_group_table
        self._unconfirmed = {
            group: node
            for group, node in self._unconfirmed.items()
            if node in alive and table(group)["state"] != "CREATED"
        }

    def request(self, spec: RoleSpec, destination: str = "") -> Request | None:
        """Return the role's request. None if no host suits it, or it could take a GPU that is still being reserved.

        An actor goes to the node `destination`, if that is alive.
        """
        if spec.host:
            return Request(0.0, {NODE_LABEL: spec.host}) if spec.host in self.nodes else None
        if spec.group_size > 1 and spec.role.slot:
            others = [node for node in self.nodes.values() if node.id != self._home]
            return learner_request(spec, self.nodes[self._home], others)
        if not spec.any_host:
            return Request(spec.gpus, {NODE_LABEL: self._home})
        if destination in self.nodes and (request := actor_request(spec, [self.nodes[destination]])):
            request = Request(request.gpus, {NODE_LABEL: destination})
        else:
            request = actor_request(spec, list(self.nodes.values()))
        if request and request.gpus and self._unconfirmed:
            return None
        return request

    def room(self, spec: RoleSpec) -> dict[str, int]:
        """Return how many actors like `spec` each node that suits them fits in all."""
        room = {}
        for node in self.nodes.values():
            if node.takes_actors and (request := actor_request(spec, [node])):
                fitting = node.memory // spec.memory
                if request.gpus:
                    fitting = min(fitting, (node.gpus - self._reserved_gpus[node.id] + ROUNDING) // request.gpus)
                room[node.id] = int(fitting)
        return room

    def options(self, spec: RoleSpec, request: Request) -> dict[str, Any]:
        """Return the options of the Ray actor that hosts the role. Reserves its GPU share if it is to keep one."""
        options = {"num_gpus": request.gpus, "memory": spec.memory or None}
        if spec.any_host:
            return options | {"label_selector": request.labels, "scheduling_strategy": "SPREAD"}
        if not request.gpus:
            return options | {"label_selector": request.labels}
        key = _reservation(spec, request)
        if key not in self._groups:
            self._groups[key] = self._reserve(spec, request)
        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._groups[key], 0)
        return options | {"scheduling_strategy": strategy}

    def _reserve(self, spec: RoleSpec, request: Request) -> Any:
        node = self.nodes[request.labels[NODE_LABEL]]
        self._reserved_gpus[node.id] += request.gpus
        if (needed := self._reserved_gpus[node.id]) > node.gpus + ROUNDING:
            raise InputError(
                f"with {spec.role.name}, the roles on this machine need {needed:g} GPUs, and its Ray node "
                f"offers {node.gpus:g}. Start that node with more, or set learner.device or actors.device to 'cpu'"
            )
        group = self._ray.util.placement_group([{"GPU": request.gpus}], bundle_label_selector=[request.labels])
        self._unconfirmed[group] = node.id
        return group

    def why_waiting(self, spec: RoleSpec, placed: Sequence[tuple[RoleSpec, Request]]) -> str:
        """Explain, for `status`, why a role has no process yet. `placed` lists the roles that have one."""
        hosts = [node for node in self.nodes.values() if node.takes_actors]
        request = self.request(spec)
        if not spec.any_host:
            if not request:
                return "its host is lost" if spec.host else "waiting for a host that takes learners and has a free GPU"
            if self._groups.get(_reservation(spec, request)) in self._unconfirmed:
                where = "the head" if request.labels[NODE_LABEL] == self._home else "its host"
                return f"waiting for {spec.gpus:g} of a GPU on {where}"
            return "its process is starting"
        if not hosts:
            return "waiting for a host that takes actors"
        if not actor_request(spec, hosts):
            return f"waiting for a host that takes actors and has a usable GPU, as actors.device is {spec.device!r}"
        if not request:
            return "waiting for the learner to get its GPU first"
        gpus = sum(host.gpus for host in hosts) - sum(taken.gpus for other, taken in placed if other.any_host)
        gpus -= sum(self._reserved_gpus[host.id] for host in hosts)
        if request.gpus > max(0, gpus) + ROUNDING:
            return f"waiting for {request.gpus:g} of a GPU, with {max(0, gpus):.2g} free"
        memory = sum(host.memory for host in hosts) - sum(other.memory for other, _ in placed)
        if spec.memory > max(0, memory):
            return f"waiting for {spec.memory / 1e6:.0f} MB of memory, with {max(0, memory) / 1e6:.0f} MB free"
        if request.gpus:  # what is free may be split between GPUs
            return f"its process is starting, or no single GPU has {request.gpus:g} free"
        return "its process is starting"


def _reservation(spec: RoleSpec, request: Request) -> tuple[str, str, int]:
    """Identify a reserved share of a GPU. It belongs to no rank, as ranks move up when a host is lost."""
    return request.labels[NODE_LABEL], spec.role.kind, request.seat
