"""Environments whose observations hide what earlier ones showed."""

import gymnasium
import numpy as np
from gymnasium import spaces


def positions_only(unit=1.0):
    space = spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda seen: unit * seen[::2], space)


class Echo(gymnasium.Env):
    """Shows 50 random cards, and pays for naming the one `delay` steps ago, or the first. Guessing earns a third."""

    observation_space = action_space = spaces.Discrete(3)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cards, self.time = self.np_random.integers(3, size=51), 0
        return self.cards[0], {}

    def step(self, action):
        right = action == self.cards[max(0, self.time - self.delay)]
        self.time += 1
        return self.cards[self.time], right / 50, self.time == 50, False, {}
