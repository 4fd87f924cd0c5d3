"""Variants of CartPole: a slow one, and one that needs memory."""

import time
from typing import Any

import gymnasium
from gymnasium import spaces, wrappers
from gymnasium.envs.classic_control import CartPoleEnv


class Sleepy(CartPoleEnv):
    """CartPole with a sleep in each step, so that a few cores can run many actors."""

    def __init__(self, seconds: float = 0.005, **options: Any) -> None:
        super().__init__(**options)
        self.seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self.seconds)
        return super().step(action)


def hide_velocities(env: gymnasium.Env) -> gymnasium.Env:
    """A wrapper that leaves only the cart's position and the pole's angle to be seen."""
    shown = spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return wrappers.TransformObservation(env, lambda observation: observation[::2], shown)


gymnasium.register("Sleepy-v0", Sleepy, max_episode_steps=500)
