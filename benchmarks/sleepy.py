"""`sleepy:Sleepy-v0`: CartPole, with a sleep of 5 ms in each step."""

import time
from typing import Any

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Sleepy(CartPoleEnv):
    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return super().step(action)


gymnasium.register("Sleepy-v0", Sleepy, max_episode_steps=500)
