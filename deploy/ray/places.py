"""What each role asks Ray for: on which nodes it may run, and how much of a GPU it gets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from deploy.backend import RoleSpec
from deploy.ray.setup import ACTORS_LABEL
from deploy.role_kinds import RoleId
from protocol.errors import InputError

NODE_LABEL = "ray.io/node-id"
ROUNDING = 1e-6  # tolerance for sums of GPU shares


@dataclass(frozen=True)
class Node:
    """A live Ray node, and the resources that it offers in all."""

    id: str
    gpus: float
    memory: float
    takes_actors: bool


@dataclass(frozen=True)
class Request:
    """A share of a GPU, and a Ray label selector for the nodes on which a role may run."""

    gpus: float = 0.0
    labels: dict[str, str] = field(default_factory=dict)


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


class Scheduler:
    """Turns role specs into Ray's scheduling options. `home` is the id of the supervisor's node.

    A role on that node keeps its share of a GPU for the whole run, in a placement group. Otherwise Ray would give the
    share of a dead learner to a pending actor, and the learner could never return.
    """

    def __init__(self, ray: Any, home: str) -> None:
        self._ray = ray
        self._home = home
        self._groups: dict[RoleId, Any] = {}
        self._reserved_gpus = 0.0
        self._unconfirmed: list[Any] = []  # placement groups that Ray has not created yet
        self.nodes: list[Node] = []
        self.refresh()

    def refresh(self) -> None:
        """Ask Ray which nodes are alive, and which placement groups it has created."""
        self.nodes = [
            Node(
                node["NodeID"],
                node["Resources"].get("GPU", 0),
                node["Resources"].get("memory", 0),
                node["Labels"].get(ACTORS_LABEL) != "no",
            )
            for node in self._ray.nodes()
            if node["Alive"]
        ]
        table = self._ray.util.placement_group_table
        self._unconfirmed = [group for group in self._unconfirmed if table(group)["state"] != "CREATED"]

    def request(self, spec: RoleSpec) -> Request | None:
        """Return the role's request. None if no host suits it, or it could take a GPU that is still being reserved."""
        if not spec.any_host:
            return Request(spec.gpus, {NODE_LABEL: self._home})
        request = actor_request(spec, self.nodes)
        if request and request.gpus and self._unconfirmed:
            return None
        return request

    def options(self, spec: RoleSpec, request: Request) -> dict[str, Any]:
        """Return the options of the Ray actor that hosts the role. Reserves its GPU share if it is to keep one."""
        options = {"num_gpus": request.gpus, "memory": spec.memory or None}
        if spec.any_host:
            return options | {"label_selector": request.labels, "scheduling_strategy": "SPREAD"}
        if not request.gpus:
            return options | {"label_selector": request.labels}
        if spec.role not in self._groups:
            self._reserve(spec.role, request)
        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._groups[spec.role], 0)
        return options | {"scheduling_strategy": strategy}

    def _reserve(self, role: RoleId, request: Request) -> None:
        self._reserved_gpus += request.gpus
        offered = sum(node.gpus for node in self.nodes if node.id == self._home)
        if self._reserved_gpus > offered + ROUNDING:
            raise InputError(
                f"with {role.name}, the roles on this machine need {self._reserved_gpus:g} GPUs, and its Ray node "
                f"offers {offered:g}. Start that node with more, or set learner.device or actors.device to 'cpu'"
            )
        group = self._ray.util.placement_group([{"GPU": request.gpus}], bundle_label_selector=[request.labels])
        self._groups[role] = group
        self._unconfirmed.append(group)

    def why_waiting(self, spec: RoleSpec, placed: Sequence[tuple[RoleSpec, Request]]) -> str:
        """Explain, for `status`, why a role has no process yet. `placed` lists the roles that have one."""
        hosts = [node for node in self.nodes if node.takes_actors]
        request = self.request(spec)
        if not spec.any_host:
            if self._groups.get(spec.role) in self._unconfirmed:
                return f"waiting for {spec.gpus:g} of a GPU on the head"
            return "its process is starting"
        if not hosts:
            return "waiting for a host that takes actors"
        if not actor_request(spec, self.nodes):
            return f"waiting for a host that takes actors and has a usable GPU, as actors.device is {spec.device!r}"
        if not request:
            return "waiting for the learner to get its GPU first"
        gpus = sum(host.gpus for host in hosts) - sum(taken.gpus for other, taken in placed if other.any_host)
        if any(host.id == self._home for host in hosts):
            gpus -= self._reserved_gpus
        if request.gpus > max(0, gpus) + ROUNDING:
            return f"waiting for {request.gpus:g} of a GPU, with {max(0, gpus):.2g} free"
        memory = sum(host.memory for host in hosts) - sum(other.memory for other, _ in placed)
        if spec.memory > max(0, memory):
            return f"waiting for {spec.memory / 1e6:.0f} MB of memory, with {max(0, memory) / 1e6:.0f} MB free"
        if request.gpus:  # what is free may be split between GPUs
            return f"its process is starting, or no single GPU has {request.gpus:g} free"
        return "its process is starting"
