"""One Atari game that plays as ale-py's vector environment does, for wrappers. It is imported only when needed."""

from typing import Any

import numpy as np
from ale_py import Action
from ale_py.env import AtariEnv

from protocol.errors import InputError


class AtariCopy(AtariEnv):
    """It starts episodes with FIRE and random no-ops, and shows the maximum of the last two screens of a step.

    Its screens are whole, as wrappers that were written for `gymnasium.make` expect. `ShrunkScreens` goes around those.
    """

    def __init__(
        self,
        *,
        maxpool: bool = True,
        noop_max: int = 30,
        use_fire_reset: bool = True,
        reward_clipping: bool = False,
        **kwargs: Any,
    ) -> None:
        try:
            super().__init__(**kwargs)
        except RuntimeError:
            for name, available in (("mode", "getAvailableModes"), ("difficulty", "getAvailableDifficulties")):
                if kwargs.get(name) is not None and kwargs[name] not in (choices := getattr(self.ale, available)()):
                    raise InputError(f"env.kwargs.{name} is {kwargs[name]!r}, and this game has {choices}") from None
            raise
        self.maxpool = maxpool
        self.noop_max = noop_max
        self.use_fire_reset = use_fire_reset
        self._reward_clipping = reward_clipping

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        _, info = super().reset(seed=seed, options=options)
        noops = int(self.np_random.integers(self.noop_max + 1))
        if self.use_fire_reset and Action.FIRE in self.ale.getMinimalActionSet():
            self.ale.act(Action.FIRE)
            noops -= 1
        for _ in range(noops):
            self.ale.act(Action.NOOP)
            if self.ale.game_over():
                self.ale.reset_game()
        return self._get_obs(), {**info, **self._get_info()}

    def step(self, action: Any) -> Any:
        pooled = self.maxpool and self._obs_type != "ram" and not self.sound_obs
        observation, reward, *rest = self._pooled_step(action) if pooled else super().step(action)
        return observation, float(np.clip(reward, -1, 1)) if self._reward_clipping else reward, *rest

    def _pooled_step(self, action: Any) -> Any:
        skip = self._frameskip
        frames = skip if isinstance(skip, int) else int(self.np_random.integers(*skip))
        try:
            self._frameskip = frames - 1
            earlier, earlier_reward, *_ = super().step(action)
            self._frameskip = 1
            screen, reward, *rest = super().step(action)
        finally:
            self._frameskip = skip
        return np.maximum(earlier, screen) if frames > 1 else screen, earlier_reward + reward, *rest
