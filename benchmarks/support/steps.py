"""Steps to fill a replay table with. It needs only numpy, and for Pong ale-py, so that peers can import it."""

from typing import Any

import numpy as np

Steps = dict[str, Any]
SMALL_TABLE, PONG_TABLE = 200_000, 50_000  # steps in a table when it is measured


def small_steps(count: int, size: int) -> Steps:
    """`count` random steps of `size` bytes each: 25 as in CartPole, or more."""
    random = np.random.default_rng(0)
    observation = (
        random.random((count, 4), np.float32) if size == 25 else random.integers(0, 256, (count, size - 9), np.uint8)
    )
    return _with_other_fields(observation)


def pong_steps(count: int) -> Steps:
    """Real 84x84 frames, from random play."""
    from ale_py.vector_env import AtariVectorEnv

    env, random = AtariVectorEnv(game="pong", num_envs=1, stack_num=1, num_threads=1), np.random.default_rng(0)
    env.reset(seed=0)
    return _with_other_fields(np.array([env.step(random.integers(0, 6, 1))[0][0, 0].copy() for _ in range(count)]))


def _with_other_fields(observation: Any) -> Steps:
    """Add zero actions, rewards and done flags, which take 9 bytes a step."""
    count = len(observation)
    others = {"action": np.int32, "reward": np.float32, "done": np.bool_}
    return {"observation": observation, **{name: np.zeros(count, dtype) for name, dtype in others.items()}}
