"""The wrapper that shows an agent what it did last, and what that earned."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from protocol.errors import InputError

ACTION, REWARD = "last_action", "last_reward"


class LastActionAndReward(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds the keys `last_action`, flattened, and `last_reward` to the observation. Both start an episode as zeros.

    An observation that is no Dict goes under the key `observation`.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        inner = env.observation_space
        parts = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"observation": inner}
        if ACTION in parts or REWARD in parts:
            raise InputError(f"LastActionAndReward adds `{ACTION}` and `{REWARD}`, and the observation has one already")
        self._is_dict = isinstance(inner, spaces.Dict)
        self._size = spaces.flatdim(env.action_space)
        added = {name: spaces.Box(-np.inf, np.inf, (size,)) for name, size in ((ACTION, self._size), (REWARD, 1))}
        self.observation_space = spaces.Dict(parts | added)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._with(observation, np.zeros(self._size), 0), info

    def step(self, action: Any) -> Any:
        flat = np.array(spaces.flatten(self.env.action_space, action))  # before the environment may change it
        observation, reward, *others = self.env.step(action)
        return self._with(observation, flat, reward), reward, *others

    def _with(self, observation: Any, action: Any, reward: Any) -> dict[str, Any]:
        parts = dict(observation) if self._is_dict else {"observation": observation}
        return parts | {ACTION: action.astype(np.float32), REWARD: np.array(reward, np.float32).reshape(1)}
