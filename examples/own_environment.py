"""An environment of your own: walk along a corridor to the end that has the prize. From this folder:

repertory check --env own_environment:Corridor-v0
repertory train --env own_environment:Corridor-v0 --set stop.score=0.9 --out runs/corridor
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (2,))  # the position, and the end with the prize
    action_space = spaces.Discrete(2)

    def __init__(self, reach=4):  # --set env.kwargs.reach=8
        self.reach = reach

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.prize = 0, self.np_random.choice([-1, 1])
        return self.observe(), {}

    def step(self, action):
        self.position += 1 if action else -1
        ended, won = abs(self.position) == self.reach, self.position == self.prize * self.reach
        return self.observe(), float(won) - 0.01, ended, False, {"statistics": {"success": float(won)}}

    def observe(self):
        return np.array([self.position / self.reach, self.prize], np.float32)


gymnasium.register("Corridor-v0", Corridor, max_episode_steps=30)
