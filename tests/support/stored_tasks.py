"""The environments and the network that stored runs in tests/fixtures name. Changing one would change those runs."""

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn


class Dashboard(gymnasium.Env):
    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (3, 3, 1), np.uint8),
        speed=spaces.Box(-1e-3, 1e-3, (2,), np.float32),
        note=spaces.Sequence(spaces.Discrete(2)),
    )
    action_space = spaces.Discrete(2)

    def _observe(self):
        picture = self.np_random.integers(256, size=(3, 3, 1), dtype=np.uint8)
        return {"picture": picture, "speed": np.float32(self.np_random.uniform(-1e-3, 1e-3, 2)), "note": ()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        return self._observe(), float(action), self.steps == 5, False, {}


class FlatBody(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Flatten(), nn.Linear(int(np.prod(shape)), 3), nn.Tanh())
