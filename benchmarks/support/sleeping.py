"""Environments that sleep in each step, so that a few cores can run many actors."""

import os
import time
from pathlib import Path

import gymnasium


def sleeping(env, seconds, slow=""):
    """`env`, whose steps sleep. They take ten times as long in a process whose id names a file in the folder `slow`."""
    step = env.step

    def sleeping_step(action):
        time.sleep(seconds * (10 if slow and Path(slow, str(os.getpid())).exists() else 1))
        return step(action)

    if seconds:
        env.step = sleeping_step
    return env


def lander(seconds=0.005, slow=""):
    return sleeping(gymnasium.make("LunarLander-v3"), seconds, slow)


def spread(seconds=0.005):
    from mpe2 import simple_spread_v4

    return sleeping(simple_spread_v4.parallel_env(N=2), seconds)
