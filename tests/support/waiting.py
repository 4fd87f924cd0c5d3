"""Environments that wait in their steps, need their main thread, or share state between their copies."""

import asyncio
import os
import random
import signal
import sqlite3
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Walk(gymnasium.Env):
    """Shows a number drawn for the episode, the steps taken and the last action. Half of the episodes are slow.

    Those sleep `seconds` in each step, and pay 1 in all. The others pay nothing.
    """

    observation_space = Box(0, 10, (3,))
    action_space = Discrete(3)

    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.drawn, self.steps = self.np_random.random(), 0
        return self.shown(0)

    def shown(self, action):
        return np.float32([self.drawn, self.steps, action]), {"action_mask": np.arange(3) != self.steps % 3}

    def step(self, action):
        assert action != self.steps % 3
        slow = self.drawn < 0.5
        time.sleep(self.seconds * slow)
        self.steps += 1
        observation, info = self.shown(action)
        over = self.steps == (5 if slow else 4)
        return observation, float(over and slow), over and slow, over and not slow, info


class Sleeper(Walk):
    def __init__(self, step=0.002, reset=0.0, first_reset=0.0):
        super().__init__()
        self.step_seconds, self.reset_seconds, self.start_seconds = step, reset, first_reset

    def reset(self, **options):
        time.sleep(self.reset_seconds + self.start_seconds)
        self.start_seconds = 0
        return super().reset(**options)

    def step(self, action):
        time.sleep(self.step_seconds)
        return super().step(action)


class Busy(Walk):
    def step(self, action):
        until = time.process_time() + 0.003
        while time.process_time() < until:
            pass
        return super().step(action)


def is_first_to_claim(path):
    try:
        Path(path).mkdir()
    except FileExistsError:
        return False
    return True


def wait_at(gate):
    """Once the folder `gate` exists, the first caller stays here until it is renamed."""
    if Path(gate).exists() and is_first_to_claim(Path(gate, "taken")):
        while Path(gate).exists():
            time.sleep(0.005)
        return True
    return False


class Gated(Walk):
    """One copy stops at a gate, in `step` or in `reset`. From then on it shows 10 as its episode's number."""

    def __init__(self, gate, method):
        super().__init__()
        self.gate, self.method, self.was_held = gate, method, False

    def reset(self, **options):
        self.was_held |= self.method == "reset" and wait_at(self.gate)
        return super().reset(**options)

    def step(self, action):
        self.was_held |= self.method == "step" and wait_at(self.gate)
        return super().step(action)

    def shown(self, action):
        observation, info = super().shown(action)
        observation[0] = 10 if self.was_held else observation[0]
        return observation, info


class Fussy(Walk):
    """Needs the main thread, and the thread that built it. It shows draws from the global generators."""

    local = threading.local()

    def __init__(self, folder):
        super().__init__()
        np.random.seed(0)
        self.folder = Path(folder)
        self.database = sqlite3.connect(":memory:")
        self.loop = asyncio.new_event_loop()
        self.local.owner = self

    def step(self, action):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        self.database.execute("select 1")
        self.loop.run_until_complete(asyncio.sleep(0.001))
        assert self.local.owner is self
        _, *rest = super().step(action)
        return np.float32([random.random(), np.random.random(), 0]), *rest

    def close(self):
        self.loop.close()
        (self.folder / str(os.getpid())).touch()


class Failing(Walk):
    def __init__(self, how=""):
        super().__init__()
        self.how = how

    def step(self, action):
        if self.how == "dies":
            os._exit(1)
        if self.how == "raises":
            raise KeyError("no such joint")
        if self.how == "hangs" and self.steps == 2:
            time.sleep(1000)
        return super().step(action)


class Counted(Sleeper):
    copies = 0

    def __init__(self):
        super().__init__()
        Counted.copies += 1

    def close(self):
        Counted.copies -= 1


GENERATOR = np.random.default_rng(0)
WORLD = {"stock": np.zeros(2)}


class Drawing(Sleeper):
    def reset(self, **options):
        GENERATOR.random()
        return super().reset(**options)


class Trading(Sleeper):
    def step(self, action):
        WORLD["stock"] += 1
        return super().step(action)


class DrawingGlobally(Sleeper):
    def step(self, action):
        random.random(), np.random.random()
        return super().step(action)


def gated_game(gate):
    from several_agents import Shifts

    class GatedShifts(Shifts):
        def step(self, actions):
            time.sleep(0.002)
            wait_at(gate)
            return super().step(actions)

    return GatedShifts()
