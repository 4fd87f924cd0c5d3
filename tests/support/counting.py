"""A batched simulator whose rows can be worked out by hand."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv


class Counting(VectorEnv):
    """A copy shows 10 times its episode's number, plus its steps, and pays its steps.

    Even copies terminate after 2 steps, and odd ones are truncated after 3. Only the action `steps % 2` is legal.
    """

    single_observation_space = Box(0, 1e6, (1,))
    single_action_space = Discrete(2)
    built: ClassVar[list[int]] = []

    def __init__(self, num_envs, mode="NEXT_STEP", gives_final=True):
        self.num_envs, self.mode, self.gives_final = num_envs, mode, gives_final
        self.metadata = {"autoreset_mode": AutoresetMode[mode]}
        self.built.append(num_envs)

    def shown(self):
        return np.float32(10 * self.episode + self.steps)[:, None], {"action_mask": np.eye(2)[self.steps % 2]}

    def begin(self, copies):
        self.episode[copies] += 1
        self.steps[copies] = 0

    def reset(self, *, seed=None, options=None):
        if options:
            self.begin(options["reset_mask"])
        else:
            self.episode, self.steps = np.ones(self.num_envs, int), np.zeros(self.num_envs, int)
        self.over = np.zeros(self.num_envs, bool)
        return self.shown()

    def step(self, actions):
        assert (self.over | (actions == self.steps % 2)).all()
        self.steps += 1
        self.begin(self.over)
        odd = np.arange(self.num_envs) % 2 == 1
        reward, terminated, truncated = self.steps.copy(), ~odd & (self.steps == 2), odd & (self.steps == 3)
        observations, info = self.shown()
        info["is_success"] = terminated
        if self.mode == "NEXT_STEP":
            self.over = terminated | truncated
        elif self.mode == "SAME_STEP":
            final = {"final_obs": observations, "final_info": info} if self.gives_final else {}
            self.begin(terminated | truncated)
            observations, info = self.shown()
            info |= final | {"is_success": terminated}
        return observations, reward, terminated, truncated, info


def five_copies():
    return Counting(5, "SAME_STEP")
