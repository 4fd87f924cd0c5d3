"""DQN for few steps: more updates for each, and what keeps so many from overfitting.

That is BBF's weight decay and longer returns (Schwarzer et al., 2023), and advantage learning (Bellemare et al., 2016).
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from protocol.interfaces.choices import Choice, Trials
from repertory.algorithms.dqn import DQN
from repertory.algorithms.spare_time import spare_time_choices


class EfficientDQN(DQN):
    defaults: ClassVar[Mapping[str, Any]] = {
        **DQN.defaults,
        "algorithm.muon": 2,
        "algorithm.muon_decay": 1,
        "algorithm.n_step": 5,
        "algorithm.action_gap": 0.7,
        "algorithm.target_period": 25,
        "algorithm.chunk_length": 10,
        "actors.environments": 4,
        "replay.min_size": 1_000,
        "replay.samples_per_insert": 64,
        "learner.batch_size": 128,
        "learner.learning_rate": {"start": 2e-3, "end": 1e-4},
        "stop.steps": 40_000,
    }

    def choices(self, trials: Trials) -> list[Choice]:
        return super().choices(trials) + spare_time_choices(self.run, trials, self.run.replay.samples_per_insert)
