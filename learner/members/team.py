"""Any number of policies for the agents of one environment, as one algorithm with one queue and one job.

An item of the queue is one environment's unroll: its row t holds the t-th row of each seat, in the columns
`FIELD/POLICY` of shape [agents of that policy, ...]. So all policies share one bound on lag, and one reservation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs
from torch import Tensor, nn

from learner.members.member import Member
from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.job import Context, Job, Outcome, Read
from protocol.interfaces.members import seat_fields
from protocol.interfaces.policy import Explore, Policy
from protocol.interfaces.task import Cut
from protocol.interfaces.task_names import column_of
from protocol.interfaces.tensor_policy import STATE
from protocol.settings import Section
from protocol.tables import Batch, Chunks, TableSpec, Window

QUEUE = "unrolls"


@dataclass(frozen=True)
class SeatCut(Cut):
    """Unrolls with several seats in each row. A step is one action of one seat."""

    def steps_in(self, played: Chunks) -> int:
        lasts = [column for name, column in played.rows.items() if name.startswith("last/")]
        by_unroll = [last.reshape(-1, self.length + self.after, last.shape[1]) for last in lasts]
        return sum(int(np.count_nonzero(~last[:, : self.length])) for last in by_unroll)


class Team(Algorithm[Section]):
    """Has a member for each policy. `policies` is keyed by name, and its tasks list their agents.

    Its own task has the environment's name and all the agents. Only the members' tasks have spaces.
    """

    continuous = True  # the policies' algorithms have already refused Box actions if they cannot take them

    def __init__(self, policies: Mapping[str, Algorithm[Section]]) -> None:
        first = next(iter(policies.values()))
        agents = tuple(agent for algorithm in policies.values() for agent in algorithm.task.agents)
        super().__init__(first.settings, first.run, replace(first.task, agents=agents, spaces=None))
        cut = first.cut
        can_act = first.has_tensor_policy or first.stateless
        if not can_act or len(first.tables()) != 1 or cut != Cut(max(cut.length, 2), after=1, unroll=True):
            raise InputError(
                f"{self.run.algorithm['name']}: with several agents, a policy with memory must be a `tensor_policy`, "
                "and each must learn from one queue of unrolls of at least 2 steps, with `after=1`"
            )
        self.cooperates = first.cooperates
        self.max_lag = first.max_lag
        self.scored_by = first.scored_by
        self._members = {name: Member(name, f"{name}-policy", algorithm) for name, algorithm in policies.items()}
        self._cut = SeatCut(cut.length, after=1, unroll=True)

    @property
    def members(self) -> Mapping[str, Member]:
        return self._members

    @property
    def cut(self) -> Cut:
        return self._cut

    def networks(self) -> nn.ModuleDict:
        return nn.ModuleDict({member.key: member.networks() for member in self.members.values()})

    def tables(self) -> dict[str, TableSpec]:
        fields = {
            column_of(key, name): structs.replace(field, shape=(len(member.task.agents), *field.shape))
            for name, member in self.members.items()
            for key, field in seat_fields(member).items()
        }
        return {QUEUE: self.unroll_queue(fields)}

    def policy(self, networks: nn.ModuleDict, explore: Explore | None) -> Policy:
        """Only the members have policies."""
        raise InputError("this takes a run of one agent, and the run has several")

    def record(self, chunks: Chunks) -> dict[str, Chunks]:
        return {QUEUE: chunks}

    def jobs(self, networks: nn.ModuleDict) -> dict[str, Job]:
        window = Window(tuple(range(self.cut.length + 1)), mask=False)
        windows = {name: window for name, field in self.tables()[QUEUE].fields.items() if not field.per_chunk}
        return {"policies": TeamJob(self.members, networks, Read(QUEUE, self.run.learner.batch_size, None, windows))}


class TeamJob:
    """Steps each member's own job in turn, on a batch that has one unroll for each of that member's seats."""

    def __init__(self, members: Mapping[str, Member], networks: nn.ModuleDict, read: Read) -> None:
        self._members = members
        self._jobs: dict[str, Job] = {}
        for name, member in members.items():
            (self._jobs[name],) = member.jobs(networks).values()
        self.reads = {QUEUE: read}
        self.state = {f"{name}/{key}": part for name, job in self._jobs.items() for key, part in job.state.items()}

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        metrics: dict[str, Tensor | float] = {}
        remarks: dict[str, Tensor] = {}
        for name, job in self._jobs.items():
            batch = replace(batches[QUEUE], data=self._columns_of(name, batches[QUEUE].data))
            prefix = f"{name}/" if len(self._jobs) > 1 else ""
            outcome = job.step(dict.fromkeys(job.reads, batch), context)
            metrics |= {prefix + key: value for key, value in outcome.metrics.items()}
            remarks |= {f"{name}: {remark}": holds for remark, holds in outcome.remarks.items()}
        return Outcome(metrics, remarks=remarks)

    def _columns_of(self, name: str, data: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A member's columns, from [batch, time, agents, ...] to [batch * agents, time, ...]."""
        frames = self._members[name].task.frames
        columns = {}
        for column, values in data.items():
            field, _, policy = column.rpartition("/")
            if field and policy == name:
                unrolls = (values if field == STATE else values.transpose(1, 2)).flatten(0, 1)
                columns[field] = unrolls[:, :, None] if field in frames else unrolls  # a history of 1
        return columns
