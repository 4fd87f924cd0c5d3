"""`envpool:ID`: one of EnvPool's environments as a Gymnasium vector environment."""

import warnings
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from actors.environments.arrays import mapped
from protocol.errors import InputError, unknown

_DECIDED = {"batch_size": "actors.environments", "seed": "seed", "env_seed": "seed"}  # options, and what sets them


class EnvPool(VectorEnv[Any, Any, Any]):
    """A pool takes its seed only when it is built, so each seeded reset builds another."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, task: str, num_envs: int, **options: Any) -> None:
        try:
            import envpool
        except ModuleNotFoundError:
            raise InputError("EnvPool's environments need the 'envpool' extra: pip install '.[envpool]'") from None
        if task not in envpool.list_all_envs():
            raise unknown("EnvPool environment", task, envpool.list_all_envs())
        for option in options.keys() & _DECIDED.keys():
            raise InputError(f"env.kwargs.{option}: set `{_DECIDED[option]}` instead")
        self.num_envs = num_envs
        self.render_mode = options.get("render_mode")
        self._make = partial(envpool.make_gymnasium, task, num_envs=num_envs, **options)
        spec = envpool.make_spec(task, num_envs=num_envs, **options)
        if spec.config.max_num_players > 1:
            raise InputError(f"environment 'envpool:{task}' has several players. Use `openspiel:` or `pettingzoo:`")
        self.max_episode_steps = spec.config.max_episode_steps
        with warnings.catch_warnings(action="ignore"):  # that its bounds are cast to float32
            self.single_observation_space = spec.gymnasium_observation_space
            self.single_action_space = spec.gymnasium_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._pool: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options:
            return self._reset_some(options["reset_mask"])
        if seed is not None or self._pool is None:
            self.close_extras()
            self._pool = self._make(seed=(seed or 0) % (2**31 - self.num_envs))  # each copy adds its index
            self._pool._gym_observation_space = self.single_observation_space
        self._observations, info = self._pool.reset()
        return self._observations, info

    def _reset_some(self, mask: Any) -> tuple[Any, dict[str, Any]]:
        """The pool answers for those copies alone, and Gymnasium's API for all."""
        observations, info = self._pool.reset(np.flatnonzero(mask))
        parts: list[Any] = []
        mapped(parts.append, observations)

        def with_new(batch: Any) -> Any:
            batch = batch.copy()
            batch[info["env_id"]] = parts.pop(0)
            return batch

        self._observations = mapped(with_new, self._observations)
        return self._observations, {}

    def step(self, actions: Any) -> Any:
        results = self._pool.step(actions)
        self._observations = results[0]
        return results

    def render(self) -> tuple[Any, ...]:
        return tuple(self._pool.render())

    def close_extras(self, **kwargs: Any) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None
