"""A task that goes on until its time is up."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Shift(gymnasium.Env):
    """Shows the time, and pays about its action. It is truncated after `length` steps."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=500, terminates=False, bonus=0, dense=True):
        self.length, self.terminates, self.bonus, self.dense = length, terminates, bonus, dense

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        ends = self.time == self.length
        reward = self.dense * float(action[0]) + self.bonus * ends
        return np.full(1, self.time, np.float32), reward, ends and self.terminates, ends and not self.terminates, {}
