"""The names by which some modules still reach the members of an algorithm."""

from collections.abc import Mapping

from torch import nn

from protocol.algorithm import Algorithm, Decision, Explore, Opponents, Policy
from protocol.errors import InputError
from protocol.members import member_name, member_tasks, pools
from protocol.settings import Section
from protocol.task import Situation, Task


class Lineup(dict[str, Policy]):
    def act(self, situation: Situation, progress: float) -> Decision:
        raise InputError("this takes a run of one agent, and the run has several")


class MultiAgent(Algorithm[Section]):
    @property
    def policies(self) -> Mapping[str, Algorithm[Section]]:
        return self.members

    @property
    def tasks(self) -> dict[str, Task]:
        return member_tasks(self)

    def policy_name(self, name: str) -> str:
        return member_name(self, name)

    @staticmethod
    def networks_of(name: str, networks: nn.ModuleDict) -> nn.ModuleDict:
        return networks

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> Lineup:
        return Lineup({name: member.policy(networks, explore) for name, member in self.members.items()})

    def pools(self, networks: nn.ModuleDict) -> dict[str, Opponents]:
        return pools(self, networks)


def policies_of(algorithm: Algorithm[Section]) -> Mapping[str, Algorithm[Section]]:
    return algorithm.members
