"""Stable-Baselines3's DQN on MinAtar Breakout: 32 environments, batches of 128, 8 samples for each insert."""

import gymnasium
import minatar.gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from timing import rate, report
from torch import nn


class Convolution(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16 * 8 * 8)
        self.layers = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Flatten())

    def forward(self, frames):
        return self.layers(frames.permute(0, 3, 1, 2))


minatar.gym.register_envs()
environments = DummyVecEnv([lambda: gymnasium.make("MinAtar/Breakout-v1", disable_env_checker=True)] * 32)
policy = {"features_extractor_class": Convolution, "net_arch": [128], "optimizer_kwargs": {"fused": True}}
schedule = {"learning_starts": 1000, "train_freq": 4, "gradient_steps": 8, "batch_size": 128}
model = DQN("MlpPolicy", environments, buffer_size=100_000, policy_kwargs=policy, device="cpu", **schedule)


def learn():
    before = model.num_timesteps
    return model.learn(1024, reset_num_timesteps=False).num_timesteps - before


def with_threads(count):
    torch.set_num_threads(count)
    return rate(learn, 4)


report({"dqn": max(map(with_threads, (1, 2)))})
