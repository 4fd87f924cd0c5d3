"""Environments that say or do more than give observations and rewards."""

import sys

import gymnasium
import numpy as np
from gymnasium import spaces


class Statistics(gymnasium.Env):
    """Each episode returns 5, and gives 0.125 under each of `names`."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, names=()):
        self.names = names

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 1.0, self.steps == 5, False, {"statistics": dict.fromkeys(self.names, 0.125)}


class Exiting(Statistics):
    def __init__(self, at_step):
        super().__init__()
        self.left = at_step

    def step(self, action):
        self.left -= 1
        if not self.left:
            sys.exit(0)
        return super().step(action)


gymnasium.register("Statistics-v0", Statistics)
gymnasium.register("Exiting-v0", Exiting)
