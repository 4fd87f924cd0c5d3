"""Environments and a tracker that need a key, cannot render, or note what is done to them."""

import os
from pathlib import Path

from gymnasium.envs.classic_control import CartPoleEnv


class Remote(CartPoleEnv):
    """It needs a key, which it writes backwards to the file `log`."""

    def __init__(self, api_key=None, login=None, log=None, refuse_after=None):
        super().__init__()
        self.key = api_key or login
        self.refuse_after = refuse_after
        if log:
            with Path(log).open("a") as file:
                print(os.getpid(), self.key[::-1], file=file)

    def step(self, action):
        if self.refuse_after is not None and Path(self.refuse_after).exists():
            raise PermissionError(f"the server refused {self.key}")
        return super().step(action)


class BrokenScreen(CartPoleEnv):
    def __init__(self, how, render_mode=None):
        super().__init__(render_mode=render_mode)
        self.how = how

    def render(self):
        if self.how == "aborts":
            os.abort()
        raise RuntimeError("there is no display")


class Rig(CartPoleEnv):
    """It notes each action and each rendering in the file `log`, whichever process it is in."""

    def __init__(self, log, render_mode=None):
        super().__init__(render_mode=render_mode)
        self.log = Path(log)

    def note(self, mark):
        with self.log.open("a") as file:
            file.write(mark)

    def step(self, action):
        self.note(".")
        return super().step(action)

    def render(self):
        self.note("r")
        return super().render()


class KeepsSettings:
    def __init__(self, run, settings, token):
        (run / "tracked.txt").write_text(f"{settings} {token[::-1]}")

    def log(self, row):
        pass

    def close(self, status):
        pass
