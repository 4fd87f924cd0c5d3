"""Stable-Baselines3 with the settings of RL Baselines3 Zoo, until it reaches a score or its time is up.

Arguments: a folder, the environment, the score, the number of recent training episodes to average, and the seconds.
"""

import os
import sys
import time
from statistics import fmean

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from timing import report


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
model = {"LunarLander-v3": lunar_lander, "Hopper-v5": hopper, "HalfCheetah-v5": half_cheetah}[name](name)
# Only SAC's batches are large enough for a second thread to pay.
torch.set_num_threads(len(os.sched_getaffinity(0)) if isinstance(model, SAC) else 1)
figures = {"return": -float("inf")}


def unfinished(variables, _):
    if any("episode" in info for info in variables["infos"]) and model.ep_info_buffer:
        recent = fmean(episode["r"] for episode in list(model.ep_info_buffer)[-window:])
        figures["return"] = max(figures["return"], recent)
    figures.update(seconds=time.time() - float(os.environ["COMMAND_START"]), steps=model.num_timesteps)
    return figures["return"] < score and figures["seconds"] < limit


model.learn(10**9, callback=unfinished)
report(figures)
