"""MAPPO (Yu et al., 2022): PPO for a team. Each agent has its own view and memory, and the critic sees the game."""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

from torch import nn

from repertory.algorithms.ppo import PPO, QUEUE, PPONetwork, PPOSettings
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


class MAPPO(PPO):
    takes_agents = True
    cooperates = True
    defaults: ClassVar[Mapping[str, Any]] = {
        **PPO.defaults,
        "algorithm.activation": "relu",
        "algorithm.gamma": 0.99,
        "algorithm.gae_lambda": 0.9,
        "algorithm.novelty": False,
        "algorithm.lstm": 64,
        "algorithm.held_noise": 1,
        "algorithm.unroll_length": 16,
        "algorithm.epochs": 4,
        "algorithm.minibatches": 2,
        "algorithm.clip": 0.2,
        "algorithm.entropy_bonus": {"start": 0.02, "end": 0},
        "actors.environments": 32,
        "learner.batch_size": 32,
        "learner.learning_rate": {"start": 2e-3, "end": 0},
        "evaluation.episodes": 100,
        "stop.steps": 2_000_000,
    }

    def __init__(self, settings: PPOSettings, run: Settings, task: Task) -> None:
        super().__init__(settings, run, task)
        if held_noise_steps(settings.held_noise):
            raise InputError("algorithm.held_noise must be 1 with several agents")

    def tables(self) -> dict[str, TableSpec]:
        return {QUEUE: self.unroll_queue(super().tables()[QUEUE].fields | {"first": Field("bool")})}

    def tensor_policy(self, networks: nn.ModuleDict, exploring: bool) -> TensorPolicy:
        """It samples in evaluation too: agents that see the same may need chance to divide their work."""
        policy = ActorCriticPolicy(cast(PPONetwork, networks["network"]))
        policy.always_samples = True
        if self.task.choices:
            policy.exported = {"probabilities": "Of each action. `repertory.load` samples from them."}
        return policy
