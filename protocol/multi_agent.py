"""Any number of policies for the agents of one environment, as one algorithm with one queue and one job.

An item of the queue is one environment's unroll: its row t holds the t-th row of each seat, in the columns
`FIELD/POLICY` of shape [agents of that policy, ...]. So all policies share one bound on lag, and one reservation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from torch import Tensor, nn

from protocol.algorithm import Algorithm, Context, Decision, Explore, Job, Opponents, Outcome, Policy, Read
from protocol.errors import InputError, unknown
from protocol.settings import Section
from protocol.tables import Batch, Chunks, Field, TableSpec, Window
from protocol.task import Cut, Situation

QUEUE = "unrolls"


def column_of(field: str, policy: str) -> str:
    return f"{field}/{policy}"


@dataclass(frozen=True)
class SeatCut(Cut):
    """Unrolls with several seats in each row. A step is one action of one seat."""

    def steps_in(self, played: Chunks) -> int:
        lasts = [column for name, column in played.rows.items() if name.startswith("last/")]
        by_unroll = [last.reshape(-1, self.length + self.after, last.shape[1]) for last in lasts]
        return sum(int(np.count_nonzero(~last[:, : self.length])) for last in by_unroll)


class Lineup(dict[str, Policy]):
    """A `Policy` for each policy's name."""

    def act(self, situation: Situation, progress: float) -> Decision:
        raise InputError("this takes a run of one agent, and the run has several")


class MultiAgent(Algorithm[Section]):
    """Joins one instance of an algorithm for each policy. `policies` is keyed by name, and its tasks list their agents.

    Its own task has the environment's name and all the agents. Only the policies' tasks have spaces.
    """

    continuous = True  # the policies' algorithms have already refused Box actions if they cannot take them

    def __init__(self, policies: Mapping[str, Algorithm[Section]]) -> None:
        first = next(iter(policies.values()))
        agents = tuple(agent for algorithm in policies.values() for agent in algorithm.task.agents)
        super().__init__(first.settings, first.run, replace(first.task, agents=agents, spaces=None))
        cut = first.cut
        if not first.stateless or len(first.tables()) != 1 or cut != Cut(max(cut.length, 2), after=1, unroll=True):
            raise InputError(
                f"{self.run.algorithm['name']}: with several agents, the policy must have no memory such as an LSTM, "
                "and learn from one queue of unrolls of at least 2 steps, with `after=1`"
            )
        self.policies = policies
        self.tasks = {name: algorithm.task for name, algorithm in policies.items()}
        self.max_lag = first.max_lag
        self.scored_by = first.scored_by
        self._cut = SeatCut(cut.length, after=1, unroll=True)

    @property
    def cut(self) -> Cut:
        return self._cut

    def policy_name(self, name: str) -> str:
        """The name of the policy that has this name itself, or that plays the agent of this name."""
        names = {agent: policy for policy, algorithm in self.policies.items() for agent in algorithm.task.agents}
        names |= {policy: policy for policy in self.policies}
        if name not in names:
            raise unknown("agent", name, names)
        return names[name]

    def networks(self) -> nn.ModuleDict:
        return nn.ModuleDict({f"{name}-policy": algorithm.networks() for name, algorithm in self.policies.items()})

    @staticmethod
    def networks_of(name: str, networks: nn.ModuleDict) -> nn.ModuleDict:
        """One policy's part of all the networks."""
        return cast(nn.ModuleDict, networks[f"{name}-policy"])

    def fields_of(self, name: str) -> dict[str, Field]:
        """The columns of one seat's row."""
        (spec,) = self.policies[name].tables().values()
        return {key: field for key, field in spec.fields.items() if not field.per_chunk}

    def tables(self) -> dict[str, TableSpec]:
        fields = {
            column_of(key, name): Field(field.dtype, (len(algorithm.task.agents), *field.shape))
            for name, algorithm in self.policies.items()
            for key, field in self.fields_of(name).items()
        }
        return {QUEUE: self.unroll_queue(fields)}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> Lineup:
        return Lineup(
            {name: own.policy(self.networks_of(name, networks), explore) for name, own in self.policies.items()}
        )

    def pools(self, networks: nn.ModuleDict) -> dict[str, Opponents]:
        """Each policy's past versions. Empty if there are none, or if the one agent has nobody to play them."""
        pools = {name: own.opponents(self.networks_of(name, networks)) for name, own in self.policies.items()}
        return {name: pool for name, pool in pools.items() if pool and len(self.task.agents) > 1}

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        return {QUEUE: chunks}

    def jobs(self, networks: nn.ModuleDict) -> dict[str, Job]:
        jobs = {}
        for name, algorithm in self.policies.items():
            (jobs[name],) = algorithm.build_jobs(self.networks_of(name, networks)).values()
        window = Window(tuple(range(self.cut.length + 1)), mask=False)
        windows = {name: window for name, field in self.tables()[QUEUE].fields.items() if not field.per_chunk}
        return {"policies": PoliciesJob(self, jobs, Read(QUEUE, self.run.learner.batch_size, None, windows))}


def policies_of(algorithm: Algorithm[Section]) -> Mapping[str, Algorithm[Section]]:
    """The algorithm of each policy, by name. With a single agent it is `algorithm` itself, under its task's name."""
    return algorithm.policies if isinstance(algorithm, MultiAgent) else {algorithm.task.name: algorithm}


class PoliciesJob:
    """Steps each policy's own job in turn, on a batch that has one unroll for each of that policy's seats."""

    def __init__(self, algorithm: MultiAgent, jobs: Mapping[str, Job], read: Read) -> None:
        self._jobs = jobs
        self._frames = {name: own.task.frames for name, own in algorithm.policies.items()}
        self.reads = {QUEUE: read}
        self.state = {f"{name}/{key}": part for name, job in jobs.items() for key, part in job.state.items()}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        metrics: dict[str, Tensor | float] = {}
        for name, job in self._jobs.items():
            batch = replace(batches[QUEUE], data=self._columns_of(name, batches[QUEUE].data))
            prefix = f"{name}/" if len(self._jobs) > 1 else ""
            outcome = job.step(dict.fromkeys(job.reads, batch), context)
            metrics |= {prefix + key: value for key, value in outcome.metrics.items()}
        return Outcome(metrics)

    def _columns_of(self, name: str, data: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A policy's columns, from [batch, time, agents, ...] to [batch * agents, time, ...]."""
        columns = {}
        for column, values in data.items():
            field, _, policy = column.rpartition("/")
            if field and policy == name:
                unrolls = values.transpose(1, 2).flatten(0, 1)
                columns[field] = unrolls[:, :, None] if field in self._frames[name] else unrolls  # a history of 1
        return columns
