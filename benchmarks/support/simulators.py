"""Batched simulators in which a point must reach a target, as users write them for numpy and for torch."""

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv

STEPS = 100
NEAR = 0.1


class NumpyReach(VectorEnv):
    """It resets in the same step, and gives the final observations. Random play has about -100."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = Box(-2, 2, (4,))
    single_action_space = Box(-1, 1, (2,))

    def __init__(self, num_envs=4096):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, (self.num_envs, 4)).astype(np.float32)
        self.steps = np.zeros(self.num_envs, int)
        return self.state, {}

    def step(self, actions):
        self.state[:, :2] = np.clip(self.state[:, :2] + 0.05 * actions, -2, 2)
        self.steps += 1
        distance = np.linalg.norm(self.state[:, :2] - self.state[:, 2:], axis=1)
        over = self.steps >= STEPS
        info = {"final_obs": self.state.copy(), "is_success": distance < NEAR}
        self.state[over] = self.np_random.uniform(-1, 1, (over.sum(), 4))
        self.steps[over] = 0
        return self.state, -distance, np.zeros_like(over), over, info


class TorchReach:
    """As Isaac Lab's are: with no base class, no declared mode and no final observations, and with a step counter."""

    single_observation_space = NumpyReach.single_observation_space
    single_action_space = NumpyReach.single_action_space
    max_episode_length = STEPS

    def __init__(self, num_envs=4096, device="cpu"):
        self.num_envs, self.device = num_envs, torch.device(device)
        self.generator = torch.Generator(self.device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=self.device)

    def drawn(self):
        return 2 * torch.rand(self.num_envs, 4, generator=self.generator, device=self.device) - 1

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self.drawn()
        with torch.inference_mode():
            self.episode_length_buf = torch.zeros_like(self.episode_length_buf)
        return self.state, {}

    @torch.inference_mode()
    def step(self, actions):
        assert actions.device == self.state.device
        self.state[:, :2] = (self.state[:, :2] + 0.05 * actions).clamp(-2, 2)
        self.episode_length_buf += 1
        distance = (self.state[:, :2] - self.state[:, 2:]).norm(dim=1)
        over = self.episode_length_buf >= STEPS
        self.state = self.drawn().where(over[:, None], self.state)
        self.episode_length_buf[over] = 0
        return self.state, -distance, torch.zeros_like(over), over, {"is_success": distance < NEAR}
