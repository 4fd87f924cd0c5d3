"""`sleepy:Sleepy-v0`: CartPole, with a sleep in each step, by default of 5 ms."""

import time
from typing import Any

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Sleepy(CartPoleEnv):
    def __init__(self, seconds: float = 0.005, **options: Any) -> None:
        super().__init__(**options)
        self.seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self.seconds)
        return super().step(action)


gymnasium.register("Sleepy-v0", Sleepy, max_episode_steps=500)
