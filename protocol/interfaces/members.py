"""What the roles ask of the `members` of an algorithm, whether it plays one agent or several."""

from torch import nn

from protocol.errors import unknown
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.policy import Opponents
from protocol.interfaces.task import Task
from protocol.interfaces.tensor_policy import STATE
from protocol.settings import Section
from protocol.tables import Field


def member_tasks(algorithm: Algorithm[Section]) -> dict[str, Task]:
    """What each member plays, by its name."""
    return {name: member.task for name, member in algorithm.members.items()}


def member_name(algorithm: Algorithm[Section], name: str) -> str:
    """The name of the member that has this name itself, or that plays the agent of this name."""
    names = {agent: own for own, member in algorithm.members.items() for agent in member.task.agents}
    names |= {own: own for own in algorithm.members}
    if name not in names:
        raise unknown("agent", name, names)
    return names[name]


def seat_fields(member: Algorithm[Section]) -> dict[str, Field]:
    """The columns of a row of one of the member's seats, and any recurrent state, which is stored for each unroll."""
    (spec,) = member.tables().values()
    return {key: field for key, field in spec.fields.items() if key == STATE or not field.per_chunk}


def pools(algorithm: Algorithm[Section], networks: nn.ModuleDict) -> dict[str, Opponents]:
    """Each member's past policies. Empty if there are none, or if the one agent has nobody to play them."""
    opponents = {name: member.opponents(networks) for name, member in algorithm.members.items()}
    return {name: pool for name, pool in opponents.items() if pool and len(algorithm.task.agents) > 1}
