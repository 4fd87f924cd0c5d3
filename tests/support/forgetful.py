"""Environments whose observations hide what earlier ones showed."""

import gymnasium
import numpy as np
from gymnasium import spaces


def positions_only(unit=1.0):
    space = spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda seen: unit * seen[::2], space)


def car_with_a_horn():
    car = gymnasium.make("MountainCarContinuous-v0")
    mixed = spaces.Dict(horn=spaces.Discrete(2), push=car.action_space)
    return gymnasium.wrappers.TransformAction(car, lambda action: action["push"], mixed)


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


class Round(gymnasium.Env):
    """Shows nothing, and pays for each action that follows the one before in a round of three."""

    observation_space = action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.pending = 0, None
        return 0, {}

    def step(self, action):
        reward = self.pending is not None and action == (self.pending + 1) % 3
        self.time, self.pending = self.time + 1, action
        return 0, reward / 20, self.time == 21, False, {}
