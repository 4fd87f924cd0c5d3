"""Environments with goals, with a success that the return does not show, and with a far reward."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Conveyor(gymnasium.Env):
    """Moves from 0 to 3 whatever the action. A step costs 1 away from the goal, and the second pays `info["tip"]`.

    With `crash`, the third step terminates and costs 5 more, of which `compute_reward` knows nothing.
    """

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {name: spaces.Box(0, 100, (1,), np.float64) for name in ("achieved_goal", "desired_goal", "observation")}
    )

    def __init__(self, goal=50, crash=False):
        self.goal, self.crash = goal, crash

    def view(self):
        values = {"achieved_goal": self.place, "desired_goal": self.goal, "observation": 10 * self.place}
        return {name: np.array([value], np.float64) for name, value in values.items()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["tip"] - (achieved_goal != desired_goal).any(-1)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.view(), {}

    def step(self, action):
        self.place += 1
        view, arrived, crashed = self.view(), self.place == self.goal, self.crash and self.place == 3
        info = {"tip": 0.5 * (self.place == 2), "success": arrived}
        reward = self.compute_reward(view["achieved_goal"], view["desired_goal"], info) - 5 * crashed
        return view, reward, arrived or crashed, self.place == 3, info


class StoppingConveyor(Conveyor):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


class Bits(gymnasium.Env):
    """Flip one bit a step, to match the goal's (Andrychowicz et al., 2017, section 3.1)."""

    def __init__(self, bits=8):
        self.bits = bits
        self.action_space = spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            {key: spaces.MultiBinary(bits) for key in ("achieved_goal", "desired_goal")}
        )

    def view(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (achieved_goal != desired_goal).any(-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.view(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.state, self.goal, {})
        return self.view(), reward, reward == 0, self.steps == self.bits, {"is_success": reward == 0}


def mistaken(mistake):
    env = Conveyor()
    right = env.compute_reward
    wrong = {
        "gave None": lambda achieved, desired, info: None,
        "must take": lambda achieved, desired: 0,
        "for missing a goal": lambda achieved, desired, info: -right(achieved, desired, info),
    }
    wrapper = gymnasium.Wrapper(env)
    wrapper.compute_reward = wrong[mistake]
    return wrapper


def steered():
    env = Conveyor()
    env.action_space = spaces.Box(-1, 1, (1,))
    return env


def rescaled():
    return gymnasium.wrappers.TransformReward(Conveyor(), lambda reward: 2 * reward)


class Gamble(gymnasium.Env):
    """One step. Action 0 pays 1 and fails. Action 1 pays nothing, succeeds, and is quick."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info = {"success": action == 1, "statistics": {"speed": 3 + 4 * action}}
        return np.zeros(1, np.float32), 1.0 - action, True, False, info


class Corridor(gymnasium.Env):
    """Pays at its far end. Of four actions one leads on and the others back, so chance never gets there."""

    observation_space = spaces.Discrete(16)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.place = self.steps = 0
        return 0, {}

    def step(self, action):
        self.place = self.place + 1 if action == self.place % 4 else max(0, self.place - 1)
        self.steps += 1
        return self.place, float(self.place == 15), self.place == 15, self.steps == 30, {}
