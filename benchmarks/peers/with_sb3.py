"""Stable-Baselines3's PPO on CartPole: 32 environments, batches of 2,048 steps, and 4 epochs of 8 minibatches."""

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from support.timing import rate, report

environments = make_vec_env("CartPole-v1", 32, env_kwargs={"disable_env_checker": True})
policy = {"optimizer_kwargs": {"fused": True, "eps": 1e-5}}
model = PPO("MlpPolicy", environments, n_steps=64, batch_size=256, n_epochs=4, policy_kwargs=policy, device="cpu")
torch.distributions.Distribution.set_default_validate_args(False)


def learn():
    before = model.num_timesteps
    return model.learn(2048, reset_num_timesteps=False).num_timesteps - before


def with_threads(count):
    torch.set_num_threads(count)
    return rate(learn, 4)


report({"ppo": max(map(with_threads, (1, 2)))})
