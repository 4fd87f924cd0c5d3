"""Stable-Baselines3 with the settings of RL Baselines3 Zoo, until it reaches a score or its time is up.

The zoo has none for MinAtar, which gets one of `MINATAR`. Arguments: a folder, the environment, the score, the number
of recent training episodes to average, the seconds, and the number of the setting. With 0 episodes the score is that of
greedy evaluations, whose time is not counted.
"""

import os
import sys
import time
from statistics import fmean

import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from support.timing import report

STEPS = 10**9
EVALUATION_STEPS = 100_000
# Environments, then DQN's settings: near `rainbow-minatar`'s, with smaller batches, and near the MinAtar paper's.
MINATAR = [
    (64, {"batch_size": 256, "learning_rate": 1e-3, "target_update_interval": 12_800, "n_steps": 3}),
    (16, {"batch_size": 128, "learning_rate": 5e-4, "target_update_interval": 4000, "n_steps": 3}),
    (4, {"batch_size": 32, "gradient_steps": 4, "learning_rate": 2.5e-4, "target_update_interval": 1000}),
]


class Convolution(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16 * 8 * 8)
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(4, 16, 3), torch.nn.ReLU(), torch.nn.Flatten())

    def forward(self, frames):
        return self.layers(frames.permute(0, 3, 1, 2))


def breakout(name):
    import minatar.gym  # here, so that the other races do not wait for it

    minatar.gym.register_envs()
    environments, settings = MINATAR[int(sys.argv[6])]
    policy = {"features_extractor_class": Convolution, "net_arch": [128], "optimizer_kwargs": {"fused": True}}
    settings = settings | {"buffer_size": 500_000, "learning_starts": 10_000, "train_freq": 1, "policy_kwargs": policy}
    settings |= {"exploration_fraction": 100_000 / STEPS, "exploration_final_eps": 0.01}
    return DQN("MlpPolicy", make_vec_env(name, environments, seed=0), seed=0, device="cpu", **settings)


def lunar_lander(name):
    settings = {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}
    return PPO("MlpPolicy", make_vec_env(name, 16, seed=0), seed=0, device="cpu", **settings)


def hopper(name):
    policy = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU, "net_arch": [256, 256]}
    settings = {"n_steps": 512, "batch_size": 32, "gae_lambda": 0.99, "gamma": 0.999, "n_epochs": 5}
    settings |= {"learning_rate": 9.80828e-05, "ent_coef": 0.00229519, "max_grad_norm": 0.7, "vf_coef": 0.835671}
    environments = VecNormalize(make_vec_env(name, seed=0), gamma=0.999)
    return PPO("MlpPolicy", environments, policy_kwargs=policy, seed=0, device="cpu", **settings)


def half_cheetah(name):
    return SAC("MlpPolicy", make_vec_env(name, seed=0), learning_starts=10_000, seed=0, device="cpu")


name, score, window, limit = sys.argv[2], float(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5])
makers = {"LunarLander-v3": lunar_lander, "Hopper-v5": hopper, "HalfCheetah-v5": half_cheetah}
model = (makers | {"MinAtar/Breakout-v1": breakout})[name](name)
# A second thread pays only for large batches.
torch.set_num_threads(len(os.sched_getaffinity(0)) if model.batch_size >= 256 else 1)
figures = {"return": -float("inf")}
began = float(os.environ["COMMAND_START"])


def evaluate_greedily():
    global began
    paused = time.time()
    environments = make_vec_env(name, 20, env_kwargs={"max_episode_steps": 10_000})
    figures["return"] = max(figures["return"], evaluate_policy(model, environments, 100)[0])
    began += time.time() - paused


def unfinished(variables, _):
    if not window:
        if model.num_timesteps % EVALUATION_STEPS < model.n_envs:
            evaluate_greedily()
    elif any("episode" in info for info in variables["infos"]) and model.ep_info_buffer:
        recent = fmean(episode["r"] for episode in list(model.ep_info_buffer)[-window:])
        figures["return"] = max(figures["return"], recent)
    figures.update(seconds=time.time() - began, steps=model.num_timesteps)
    return figures["return"] < score and figures["seconds"] < limit


model.learn(STEPS, callback=unfinished)
report(figures)
