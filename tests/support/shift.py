"""A task that goes on until its time is up."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Shift(gymnasium.Env):
    """Shows the time, unless its `clock` starts at random, and pays about its action. It lasts `length` steps."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=500, terminates=False, bonus=0, dense=True, clock=True):
        self.clock = clock
        self.length, self.terminates, self.bonus, self.dense = length, terminates, bonus, dense

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.start = 0, 0 if self.clock else self.np_random.uniform(0, 1000)
        return np.full(1, self.start, np.float32), {}

    def step(self, action):
        self.time += 1
        ends = self.time == self.length
        reward = self.dense * float(action[0]) + self.bonus * ends
        shown = np.full(1, self.start + self.time, np.float32)
        return shown, reward, ends and self.terminates, ends and not self.terminates, {}
