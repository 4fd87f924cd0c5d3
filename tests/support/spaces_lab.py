"""Small environments with every kind of observation, action and mask."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    """Five steps, each paying 1 for naming the cue that is shown."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.draw()
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.pay(action)
        self.t += 1
        self.draw()
        return self.observe(), reward, self.t >= 5, False, self.info()

    def draw(self):
        self.cue, self.side, self.banned = self.np_random.integers(2, size=3)

    def observe(self):
        return np.eye(2, dtype=np.float32)[self.cue]

    def pay(self, action):
        return float(action == self.cue)

    def info(self):
        return {}


class Camera(Cue):
    """The picture says what the first head should choose, and a gauge near 1e5 the second.

    The first head has two ways to name each colour, and a mask that bans one of them. The best return is 5.
    """

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), gauge=spaces.Box(0, 1e6, (1,)), gear=spaces.Discrete(3)
    )
    action_space = spaces.MultiDiscrete([4, 2])

    def observe(self):
        picture = self.np_random.integers(0, 60, (8, 8, 3), dtype=np.uint8)
        picture[2:6, 2:6, self.cue] = 255
        gauge = np.array([3e5 + 1e5 * self.side + 1e4 * self.np_random.normal()], np.float32)
        return {"camera": picture, "gauge": gauge, "gear": int(self.np_random.integers(3))}

    def action_masks(self):
        return np.append(np.arange(4) // 2 != self.banned, [True, True])

    def pay(self, action):
        if action[0] // 2 == self.banned:
            return -100.0
        return float(action[0] % 2 == self.cue and action[1] == self.side)


class Mixed(Cue):
    action_space = spaces.Dict(
        aim=spaces.Box(2, 4, (2,)), keys=spaces.MultiBinary(2), pair=spaces.Tuple([spaces.Discrete(3, start=-1)])
    )

    def pay(self, action):
        return float(action["keys"][0] == self.cue)


class Floor(Cue):
    action_space = spaces.Box(5, np.inf, (1,))

    def pay(self, action):
        return 1 - abs(float(action[0]) - (6 + self.cue))


class Flattened(Cue):
    observation_space = spaces.Dict(camera=spaces.Box(0, 255, (4, 4, 3), np.uint8), cue=spaces.Discrete(2))

    def observe(self):
        return {"camera": self.np_random.integers(0, 9, (4, 4, 3), dtype=np.uint8), "cue": int(self.cue)}


class InObservation(Cue):
    """The banned action pays 100."""

    observation_space = spaces.Dict(observation=Cue.observation_space, action_mask=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3)

    def observe(self):
        return {"observation": super().observe(), "action_mask": np.array([1, 1, 0], np.int8)}

    def pay(self, action):
        return 100.0 if action == 2 else super().pay(action)


class LateMask(Cue):
    """Its info bans action 0, from its `after`-th step on."""

    def __init__(self, after=3):
        self.left = after

    def info(self):
        self.left -= 1
        return {"action_mask": [0, 1]} if self.left < 0 else {}


class Breaks(Cue):
    """Raises at the third step of an episode."""

    def pay(self, action):
        if self.t == 2:
            raise RuntimeError("the simulator crashed")
        return 1.0


for kind in (Camera, Mixed, Floor, Flattened, InObservation, LateMask, Breaks):
    gymnasium.register(f"Spaces{kind.__name__}-v0", kind)
