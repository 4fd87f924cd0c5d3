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
    """Random observations of any space. Episodes terminate or are truncated at random."""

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
    """Pays `reward` for action 1, in episodes of five steps unless `endless`.

    After 25 steps it can misbehave: `fail` raises, `chatter` prints that many characters, and `sleep` slows each step.
    A file in the folder `orders` makes it crash once, or hang if the file is named "hang". Each seeded reset appends
    its seed, its process id and $HOME to the file `notes`.
    """

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2, start=0)

    def __init__(self, notes="", fail=False, chatter=0, sleep=0.0, reward=1.0, endless=False, orders=""):
        self.orders = orders
        self.notes = notes
        self.fail = fail
        self.chatter = chatter
        self.sleep = sleep
        self.reward = reward
        self.endless = endless
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.notes:
            with Path(self.notes).open("a") as file:
                file.write(f"{seed} {os.getpid()} {os.environ.get('HOME')}\n")
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps > 25:  # the launch tries the environment for 20 steps, which must succeed
            if self.fail:
                raise ZeroDivisionError("the probe was told to fail")
            if self.chatter:
                print("x" * self.chatter)
            time.sleep(self.sleep)
            if self.orders:
                for order in Path(self.orders).iterdir():
                    order.unlink()
                    if order.name == "hang":
                        time.sleep(3600)
                    raise OSError("the probe was told to crash")
        terminated = not self.endless and self.steps % 5 == 0
        return np.zeros(1, np.float32), self.reward * action, terminated, False, {}


class Aim(gymnasium.Env):
    """One step that shows a target from -1 to 1. The best action is [15 + 4 * target, 2 * target].

    The first dimension is bounded and the second is not.
    """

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
    """Has MultiDiscrete actions."""

    action_space = spaces.MultiDiscrete([2, 2])


for game in (Counting, Noise, Masked, Probe, Aim, Keys):
    gymnasium.register(f"{game.__name__}-v0", game)
