"""Pendulum with its velocity hidden from the policy."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Pendulum(gymnasium.ObservationWrapper):
    """With `privileged`, the critic gets the velocity, in Isaac Lab's form."""

    def __init__(self, privileged=True):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self._columns = {"policy": slice(2), "critic": slice(2, 3)} if privileged else {"policy": slice(2)}
        high = self.env.observation_space.high
        self.observation_space = spaces.Dict(
            {key: spaces.Box(-high[own], high[own]) for key, own in self._columns.items()}
        )

    def observation(self, observation):
        return {key: np.array(observation[own]) for key, own in self._columns.items()}
