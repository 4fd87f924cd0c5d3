"""The environment of the run in tests/fixtures_readings. Changing it would change that run."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Clock(gymnasium.Env):
    observation_space = spaces.Box(0, 4e9, (1,), np.float64)
    action_space = spaces.Box(0, np.inf, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.array([1.8e9]), {}

    def step(self, action):
        self.steps += 1
        return np.array([1.8e9 + 1000 * self.steps]), float(action[0]), self.steps == 5, False, {}


class Labelled(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Dict(
            level=env.observation_space, clock=Clock.observation_space, note=spaces.Text(1)
        )

    def observation(self, observation):
        return {"level": observation, "clock": np.array([1.8e9]), "note": "ab"[self.unwrapped.steps % 2]}


def make():
    """A new run would refuse its action, its note and its wrappers, and read its clock as float64."""
    return Labelled(gymnasium.wrappers.NormalizeObservation(Clock()))
