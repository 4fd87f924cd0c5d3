"""`Repertory/Recall-v0`, a task that cannot be solved without memory."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from protocol.transport.packing import Array


class Recall(gymnasium.Env[Array, Any]):
    """The first step shows one of `cues`. After `delay` blank steps, naming it pays 1. No other action counts.

    Guessing earns 1 / cues.
    """

    def __init__(self, cues: int = 4, delay: int = 8) -> None:
        self.observation_space = spaces.Box(0, 1, (cues + 1,))  # the one-hot cue, and a flag that asks for it
        self.action_space = spaces.Discrete(cues)
        self._cues = cues
        self._delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(self._cues))
        self._steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        asked = self._steps > self._delay
        self._steps += 1
        return self._observe(), float(asked and action == self._cue), asked, False, {}

    def _observe(self) -> Array:
        observation = np.zeros(self._cues + 1, np.float32)
        observation[self._cue] = self._steps == 0
        observation[-1] = self._steps == self._delay + 1
        return observation
