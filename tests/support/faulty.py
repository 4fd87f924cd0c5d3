"""Environments that give one bad value, and many small tasks. Their ids start with `faulty:`."""

import gymnasium
import numpy as np
from gymnasium import spaces

import repertory


class Glitch(gymnasium.Env):
    """Gives `value` once, at its step number `at`, as its `part`: "reset", "observation", "reward" or "info".

    Episodes take ten steps, and each step pays `pay`.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, part="", value=0.0, at=30, pay=1.0):
        self.part = part
        self.value = value
        self.at = at
        self.pay = pay
        self.steps = 0

    def given(self, part, usual):
        return self.value if part == self.part and self.steps == self.at else usual

    def reset(self, *, seed=None, options=None):
        return np.array([0.0, self.given("reset", 0.0)]), {}

    def step(self, action):
        self.steps += 1
        observation = np.array([0.0, self.given("observation", 1.0)])
        info = {"value": self.given("info", 0.0)}
        return observation, self.given("reward", self.pay), self.steps % 10 == 0, False, info


class Foggy(repertory.GameState):
    """A game of three moves, whose second position shows NaN."""

    actions, players = 2, 1

    def __init__(self):
        self.moves = 0

    def current_player(self):
        return 0

    def legal_actions(self):
        return [0, 1]

    def apply_action(self, action):
        self.moves += 1

    def is_terminal(self):
        return self.moves == 3

    def returns(self):
        return [0.0]

    def observation(self):
        return np.array([np.nan if self.moves == 1 else 0.0], np.float32)


gymnasium.register("Glitch-v0", Glitch)
TASKS = [f"faulty:Task{number}-v0" for number in range(256)]
for task in TASKS:
    gymnasium.register(task.removeprefix("faulty:"), Glitch, disable_env_checker=True)
