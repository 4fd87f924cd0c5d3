"""MAPPO (Yu et al., 2022): PPO for a team. Each agent has its own view and memory, and the critic sees the game."""

from collections.abc import Mapping
from typing import Any, ClassVar

from repertory.algorithms.seats import SeatPPO


class MAPPO(SeatPPO):
    cooperates = True
    defaults: ClassVar[Mapping[str, Any]] = {
        **SeatPPO.defaults,
        "algorithm.hidden": [128, 128],
        "algorithm.activation": "relu",
        "algorithm.gamma": 0.99,
        "algorithm.gae_lambda": 0.8,
        "algorithm.novelty": False,
        "algorithm.lstm": 64,
        "algorithm.held_noise": 1,
        "algorithm.unroll_length": 16,
        "algorithm.minibatches": 4,
        "algorithm.clip": 0.2,
        "algorithm.entropy_bonus": {"start": 0.01, "end": 0},
        "actors.environments": 32,
        "learner.batch_size": 64,
        "learner.learning_rate": {"start": 2e-3, "end": 0},
        "evaluation.episodes": 100,
        "stop.steps": 2_000_000,
    }
