"""PPO in self-play, regularised as in magnetic mirror descent (Sokota et al., 2023), with a pool of past policies.

Plain self-play circles around a mixed equilibrium. An entropy bonus, and a penalty on the divergence from a slowly
moving copy of the policy, the magnet, turn those circles into a spiral towards it. A log barrier keeps rare actions
alive. The agent that is evaluated has the average of the recent weights, which lies nearer to the spiral's centre.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Annotated, Any, ClassVar, cast

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn

from repertory.algorithms.ppo import PPO, QUEUE, PPOJob, PPONetwork, Weight
from repertory.algorithms.seats import SeatJob, SeatPPO, SeatSettings
from repertory.extend import (
    ActionDistribution,
    ActionHead,
    Batch,
    Clock,
    Columns,
    Context,
    Field,
    Opponents,
    Outcome,
    Read,
    Schedule,
    TableSpec,
    Task,
    TensorPolicy,
    follow,
    network_input,
)

RESULT_DECAY = 0.97  # of the results against each member of the pool, for each update
Age = Annotated[float, Meta(ge=0, le=0.5)]


class SelfPlaySettings(SeatSettings, frozen=True):
    magnet_weight: Annotated[
        Weight, Meta(description="Weight of the KL divergence from the policy to its slowly moving copy, the magnet.")
    ] = 0.1
    magnet_age: Annotated[
        Age,
        Meta(description="Mean age of the weights whose average is the magnet, as a fraction of the updates so far."),
    ] = 0.04
    barrier_weight: Annotated[
        Schedule,
        Meta(
            description="Weight of the KL divergence from the uniform policy to the policy. Unlike the entropy "
            "bonus, it keeps every legal action likely enough to come back once the opponents stop expecting it."
        ),
    ] = Schedule(start=0.05, end=0.01)
    average_age: Annotated[
        Age,
        Meta(
            description="Mean age, as a fraction of the updates so far, of the weights whose average is "
            "evaluated, loaded and exported. 0 takes the newest weights, and 0.5 averages all equally.",
        ),
    ] = 0.2
    prune_below: Annotated[
        float,
        Meta(
            ge=0,
            le=1,
            description="The agent that is evaluated, loaded and exported never takes a discrete action whose "
            "probability is below this fraction of the likeliest one's. Actors do, so that they explore.",
        ),
    ] = 0.1
    pool_size: Annotated[
        int, Meta(ge=0, le=64, description="Number of past policies in the pool. They are published with the weights.")
    ] = 6
    pool_every: Annotated[
        int, Meta(ge=1, description="Number of updates after which the policy replaces the pool's oldest member.")
    ] = 25
    pool_share: Annotated[
        float, Meta(ge=0, le=1, description="Fraction of games in which a member of the pool plays half of the seats.")
    ] = 0.1


def averaging_rate(earlier_updates: int, age: float) -> float:
    """The rate of polynomial-decay averaging (Shamir and Zhang, 2013) whose terms have the mean relative age `age`."""
    return (1 - age) / (1 - age + age * earlier_updates)


class PrunedHead(nn.Module):
    """An action head without the unlikely actions that only the barrier keeps alive (Perolat et al., 2022)."""

    def __init__(self, head: ActionHead, choices: Sequence[int], below: float) -> None:
        super().__init__()
        self.head = head
        self._choices = list(choices)
        self._below = below

    def forward(self, features: Tensor, legal: Tensor | None) -> ActionDistribution:
        distribution: ActionDistribution = self.head(features, legal)
        if self._below and (probabilities := distribution.probabilities()) is not None:
            heads = probabilities.split_with_sizes(self._choices, -1) if len(self._choices) > 1 else [probabilities]
            kept = torch.cat([head >= self._below * head.amax(-1, keepdim=True) for head in heads], -1)
            distribution = self.head(features, kept)
        return distribution


class Pool(nn.Module):
    """Past policies, and how the learning seats have lately done against each. It starts as copies of `network`."""

    returns: Tensor  # [members], a decayed sum over episodes
    episodes: Tensor  # [members], their decayed count

    def __init__(self, network: PPONetwork, size: int) -> None:
        super().__init__()
        member = deepcopy(network).requires_grad_(False)
        member.critic_body = None  # members only act
        self.members = nn.ModuleList(deepcopy(member) for _ in range(size))
        self.register_buffer("returns", torch.zeros(size))
        self.register_buffer("episodes", torch.zeros(size))

    def replace_member(self, index: int, network: PPONetwork) -> None:
        self.members[index].load_state_dict(network.state_dict(), strict=False)
        self.returns[index].zero_()
        self.episodes[index].zero_()

    def record_results(self, data: Mapping[str, Tensor], context: Context) -> None:
        """Add the rewards and the episodes of a batch of unrolls to the members that they were played against."""
        members = torch.arange(len(self.members), device=self.returns.device)
        against = (data["opponent"][..., None] == members) & ~data["last"][..., None]  # [batch, time, members]
        for total, column in ((self.returns, "reward"), (self.episodes, "first")):
            added = (against * data[column][..., None]).sum((0, 1)).float()
            total.mul_(RESULT_DECAY).add_(context.sum_over_learners(added))

    def weights(self) -> np.ndarray:
        """1 / rank, where the member that holds the learner to the lowest return is first, as is one not yet met."""
        mean_return = torch.where(self.episodes > 0, self.returns / self.episodes, -torch.inf)
        rank = 1 + (mean_return[None] < mean_return[:, None]).sum(1)
        return (1 / rank).cpu().numpy()


class SelfPlay(SeatPPO):
    settings: SelfPlaySettings
    settings_type = SelfPlaySettings
    scored_by = ("prune_below",)
    defaults: ClassVar[Mapping[str, Any]] = {
        **PPO.defaults,
        "algorithm.hidden": [128, 128],
        "algorithm.activation": "relu",
        "algorithm.gamma": 0.99,
        "algorithm.novelty": False,
        "algorithm.lstm": 0,
        "algorithm.held_noise": 1,
        "algorithm.gae_lambda": 0.8,
        "algorithm.unroll_length": 16,
        "algorithm.epochs": 2,
        "algorithm.minibatches": 4,
        "algorithm.clip": 0.2,
        "algorithm.entropy_bonus": 0.02,
        "algorithm.continuous_entropy_bonus": 0,
        "algorithm.initial_std": 0.5,
        "actors.environments": 64,
        "learner.batch_size": 64,
        "evaluation.episodes": 100,
        "evaluation.full_episodes": 1000,
        "stop.steps": 5_000_000,
    }

    def networks(self) -> nn.ModuleDict:
        networks = super().networks()
        networks["average"] = average = deepcopy(cast(PPONetwork, networks["network"])).requires_grad_(False)
        average.add_module("head", PrunedHead(average.head, self.task.choices, self.settings.prune_below))
        networks["pool"] = Pool(cast(PPONetwork, networks["network"]), self.settings.pool_size)
        return networks

    def tables(self) -> dict[str, TableSpec]:
        return {QUEUE: self.unroll_queue(super().tables()[QUEUE].fields | {"opponent": Field("int8")})}

    def tensor_policy(self, networks: nn.ModuleDict, exploring: bool) -> TensorPolicy:
        return self.sampling_policy(networks["network" if exploring else "average"])

    def opponents(self, networks: nn.ModuleDict) -> Opponents | None:
        pool = cast(Pool, networks["pool"])
        policies = [self.policy(nn.ModuleDict({"average": member}), None) for member in pool.members]
        return Opponents(policies, pool.weights, self.settings.pool_share) if policies else None

    def jobs(self, networks: nn.ModuleDict) -> dict[str, PPOJob]:
        return {"network": SelfPlayJob(networks, self.task, self.settings, self.unroll_read(QUEUE))}


class SelfPlayJob(SeatJob):
    """PPO's update with the magnet's pull and the barrier. Afterwards the magnet, the average and the pool follow."""

    _settings: SelfPlaySettings

    def __init__(self, networks: nn.ModuleDict, task: Task, settings: SelfPlaySettings, read: Read) -> None:
        super().__init__(cast(PPONetwork, networks["network"]), task, settings, read)
        self._pool = cast(Pool, networks["pool"])
        self._average = networks["average"]
        self._magnet = deepcopy(self._network).requires_grad_(False)
        self.state["magnet"] = self._magnet

    def penalty(self, distribution: ActionDistribution, steps: Columns, clock: Clock) -> Tensor:
        features, _ = self._magnet(network_input(self._task, steps), steps["first"], steps.get("state"))
        pull = self._settings.magnet_weight * distribution.divergence(self._magnet.head(features, steps.get("legal")))
        return pull + clock.at(self._settings.barrier_weight) * distribution.log_barrier()

    def step(self, batches: Mapping[str, Batch[Tensor]], context: Context) -> Outcome:
        settings = self._settings
        outcome = super().step(batches, context)
        follow(self._magnet, self._network, averaging_rate(context.steps, settings.magnet_age))
        follow(self._average, self._network, averaging_rate(context.steps, settings.average_age))
        if settings.pool_size:
            self._pool.record_results(batches[QUEUE].data, context)
            additions, remainder = divmod(context.steps + 1, settings.pool_every)
            if not remainder:
                self._pool.replace_member(additions % settings.pool_size, self._network)
        return outcome
