"""One of several instances of an algorithm in a run. Each instance is unaware of the others."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from torch import Tensor, nn

from protocol.interfaces.algorithm import Algorithm, Reanalysis
from protocol.interfaces.graphs import Graph
from protocol.interfaces.job import Job
from protocol.interfaces.policy import Explore, Opponents, Policy
from protocol.interfaces.task import Cut
from protocol.interfaces.task_names import table_of
from protocol.interfaces.tensor_policy import TensorPolicy
from protocol.settings import Section
from protocol.tables import Chunks, TableSpec


class Member(Algorithm[Section]):
    """Wraps the algorithm of one task or policy, so that it can be given the networks of the whole run.

    The algorithm gets only those under `key`, and `name` is added to the names of its tables.
    """

    continuous = True  # the wrapped algorithm has already refused Box actions if it cannot take them

    def __init__(self, name: str, key: str, algorithm: Algorithm[Section]) -> None:
        super().__init__(algorithm.settings, algorithm.run, algorithm.task)
        self.key = key
        self._name = name
        self._algorithm = algorithm
        self.max_lag = algorithm.max_lag
        self.info_keys = algorithm.info_keys
        self.stateless = algorithm.stateless
        self.cooperates = algorithm.cooperates
        self.fits_any_rows = algorithm.fits_any_rows
        self.samples = algorithm.samples
        self.scored_by = algorithm.scored_by
        self.recorded_by = algorithm.recorded_by

    @property
    def cut(self) -> Cut:
        return self._algorithm.cut

    def networks(self) -> nn.ModuleDict:
        """This member's own networks, before any of their layers are shared."""
        return self._algorithm.networks()

    def own_networks(self, networks: nn.ModuleDict) -> nn.ModuleDict:
        return cast(nn.ModuleDict, networks[self.key])

    def tables(self) -> dict[str, TableSpec]:
        return {table_of(self._name, table): spec for table, spec in self._algorithm.tables().items()}

    def tensor_policy(self, networks: nn.ModuleDict, exploring: bool) -> TensorPolicy:
        return self._algorithm.tensor_policy(self.own_networks(networks), exploring)

    @property
    def has_tensor_policy(self) -> bool:
        return self._algorithm.has_tensor_policy

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> Policy:
        return self._algorithm.policy(self.own_networks(networks), explore)

    def agent_policy(self, networks: nn.ModuleDict, explore: Explore | None, state: Mapping[str, Tensor]) -> Policy:
        """Hands on the tensors of this member's jobs, under the names that they would have if it were alone."""
        own_part = re.compile(re.escape(table_of(self._name, "")) + "(?=/)")
        own = {own_part.sub("", name, count=1): tensor for name, tensor in state.items() if own_part.search(name)}
        return self._algorithm.agent_policy(self.own_networks(networks), explore, own)

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        return {table_of(self._name, table): rows for table, rows in self._algorithm.record(chunks).items()}

    def reanalysis(self, networks: nn.ModuleDict, explore: Explore) -> Reanalysis | None:
        reanalysis = self._algorithm.reanalysis(self.own_networks(networks), explore)
        if reanalysis is None:
            return None
        read = replace(reanalysis.read, table=table_of(self._name, reanalysis.read.table))
        return replace(reanalysis, read=read)

    def opponents(self, networks: nn.ModuleDict) -> Opponents | None:
        return self._algorithm.opponents(self.own_networks(networks))

    def jobs(self, networks: nn.ModuleDict) -> Mapping[str, Job]:
        return self._algorithm.jobs(self.own_networks(networks))

    def graphs(self, networks: nn.ModuleDict) -> Mapping[str, Graph]:
        return self._algorithm.graphs(self.own_networks(networks))
