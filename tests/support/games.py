"""Small environments whose every step can be worked out by hand. Their ids start with `games:`."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Counting(gymnasium.Env):
    """Shows (episode, step, length) in one array that it reuses. Step t pays t. Lengths are 3 or 5."""

    observation_space = spaces.Box(0, np.inf, (3,))

    def __init__(self, ending=(True, False), start=0):
        self.action_space = spaces.Discrete(3, start=start)
        self.ending = ending  # terminated, truncated
        self.state = np.zeros(3, np.float32)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.state[:] = 0, 0, 3 + 2 * (seed % 2)
        self.state[:2] = self.state[0] + 1, 0
        return self.state, {}

    def step(self, action):
        assert action in self.action_space
        self.action = action
        self.state[1] += 1
        over = bool(self.state[1] == self.state[2])
        return self.state, float(self.state[1]), over and self.ending[0], over and self.ending[1], {}


class Noise(gymnasium.Env):
    """Random observations of any space, and episodes that end at random, in either way."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, shape=(48, 48), dtype="uint8"):
        self.observation_space = space or spaces.Box(0, 1 if dtype == "bool" else 255, tuple(shape), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        end = self.np_random.random()
        return self.observation_space.sample(), 1.0, end < 0.07, end > 0.93, {}


class Masked(gymnasium.Env):
    """Two of four actions are legal, and a coin says which pays. An illegal one raises. The final mask is empty."""

    observation_space = spaces.MultiBinary(5)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.deal()

    def deal(self):
        self.legal = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8) * (self.steps < 4)
        self.coin = self.np_random.integers(2)
        return np.append(self.legal, self.coin).astype(np.int8), {"action_mask": self.legal}

    def step(self, action):
        assert self.legal[action], "an illegal action"
        reward = float(action == np.flatnonzero(self.legal)[self.coin])
        self.steps += 1
        observation, info = self.deal()
        return observation, reward, self.steps == 4, False, info


class Probe(gymnasium.Env):
    """Pays for action 1, and can be told to misbehave once it runs outside the launching process."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2, start=0)

    def __init__(self, notes="", fail=False, chatter=0, sleep=0.0, reward=1.0, endless=False, orders=""):
        self.orders = orders
        self.notes, self.fail, self.chatter, self.sleep = notes, fail, chatter, sleep
        self.reward, self.endless, self.steps = reward, endless, 0

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.notes:
            with Path(self.notes).open("a") as file:
                file.write(f"{seed} {os.environ.get('HOME')}\n")
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps > 25:  # past the launch's trial
            if self.fail:
                raise ZeroDivisionError("the probe was told to fail")
            if self.chatter:
                print("x" * self.chatter)
            time.sleep(self.sleep)
            for order in Path(self.orders).iterdir() if self.orders else ():
                order.unlink()
                time.sleep(3600 if order.name == "hang" else 0)
                raise OSError("the probe was told to crash")
        return (
            np.zeros(1, np.float32),
            self.reward * action,
            not self.endless and self.steps % 5 == 0,
            False,
            {},
        )


class Aim(gymnasium.Env):
    """Shows a target from -1 to 1. The best action is 15 + 4 times that, and twice that, which has no bounds."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(np.array([[10], [-np.inf]], np.float32), np.array([[20], [np.inf]], np.float32))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        assert action in self.action_space
        misses = (action[:, 0] - [15, 0]) / [4, 2] - self.target
        return self.target, -float(np.abs(misses).sum()), True, False, {}


class Keys(Noise):
    action_space = spaces.MultiDiscrete([2, 2])


for game in (Counting, Noise, Masked, Probe, Aim, Keys):
    gymnasium.register(f"{game.__name__}-v0", game)
