"""What PPO needs to play the seats of several agents, be they a team or opponents."""

from collections.abc import Mapping
from typing import Annotated, cast

import torch
from msgspec import Meta
from torch import Tensor, nn

from repertory.algorithms.ppo import PPO, QUEUE, PPOJob, PPONetwork, PPOSettings
from repertory.extend import (
    ActorCriticPolicy,
    Field,
    InputError,
    Settings,
    TableSpec,
    Task,
    TensorPolicy,
    held_noise_steps,
)


class SeatSettings(PPOSettings, frozen=True):
    cut_off_trust: Annotated[
        float,
        Meta(
            ge=0,
            le=1,
            description="A seat that is cut off bootstraps from this fraction of its final observation's value, and "
            "for the rest from the mean return.",
        ),
    ] = 0.5


class SeatPPO(PPO):
    settings: SeatSettings
    settings_type = SeatSettings
    takes_agents = True

    def __init__(self, settings: SeatSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if held_noise_steps(settings.held_noise):
            raise InputError("algorithm.held_noise must be 1 with several agents")

    def tables(self) -> dict[str, TableSpec]:
        fields = super().tables()[QUEUE].fields | dict.fromkeys(("first", "cut_off"), Field("bool"))
        return {QUEUE: self.unroll_queue(fields)}

    def tensor_policy(self, networks: nn.ModuleDict, exploring: bool) -> TensorPolicy:
        return self.sampling_policy(networks["network"])

    def sampling_policy(self, network: nn.Module) -> TensorPolicy:
        """It samples in evaluation too. Opponents exploit a fixed choice, and a team may divide its work by chance."""
        policy = ActorCriticPolicy(cast(PPONetwork, network))
        policy.always_samples = True
        if self.task.choices:
            policy.exported = {
                **policy.exported,
                "probabilities": "Of each action. `repertory.load` samples from them.",
            }
        return policy

    def jobs(self, networks: nn.ModuleDict) -> dict[str, PPOJob]:
        network = cast(PPONetwork, networks["network"])
        return {"network": SeatJob(network, self.task, self.settings, self.unroll_read(QUEUE))}


class SeatJob(PPOJob):
    _settings: SeatSettings

    def trusted_values(self, value: Tensor, data: Mapping[str, Tensor]) -> Tensor:
        """No reward corrects the value of a state that is seen only at the time limit, so a policy would chase it."""
        mean_return = self._network.value.mean.float()
        return torch.where(data["cut_off"], mean_return.lerp(value, self._settings.cut_off_trust), value)
