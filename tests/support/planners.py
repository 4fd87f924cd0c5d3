"""A stand-in for a planner, whose best parameters are a known function of the context."""

import gymnasium
import numpy as np
from gymnasium import spaces


def best_params(context, params):
    best = np.array([context[0], -context[1], 0.5])
    return best / np.linalg.norm(best) if params == "sphere" else 2 + 0.7 * best


class BlackBox(gymnasium.Env):
    """One step, which pays minus the squared distance from `best_params`. `params` picks the action space."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, params):
        self.params = params
        self.action_space = spaces.Box(-1, 1, (3,)) if params == "sphere" else spaces.Box(1, 3, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.context, {}

    def step(self, action):
        return self.context, -float(np.square(action - best_params(self.context, self.params)).sum()), True, False, {}


gymnasium.register("BlackBox-v0", BlackBox)
