"""Environments and a network that are broken on purpose."""

import gymnasium
import numpy as np
from gymnasium import wrappers
from torch import nn


def blind(id):
    env = gymnasium.make(id)
    return wrappers.TransformObservation(env, np.zeros_like, env.observation_space)


def paying(id, factor):
    return wrappers.TransformReward(gymnasium.make(id), lambda reward: factor * reward)


def numb(id):
    env = gymnasium.make(id)
    return wrappers.TransformAction(env, lambda action: 0 * action, env.action_space)


class Dropping(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Flatten(), nn.Linear(np.prod(shape), 64), nn.ReLU(), nn.Dropout(0.5))


class Stale(gymnasium.Wrapper):
    """Each step returns the observation of the reset."""

    def __init__(self, id):
        super().__init__(gymnasium.make(id))

    def reset(self, **options):
        self.first, info = super().reset(**options)
        return self.first, info

    def step(self, action):
        return self.first, *super().step(action)[1:]


class Uncleared(gymnasium.Wrapper):
    """Its reset forgets the count of steps by which it times out."""

    def __init__(self, id):
        super().__init__(gymnasium.make(id))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, self.steps >= 100, info
