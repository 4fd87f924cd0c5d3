"""SBX with the settings of RL Baselines3 Zoo, until it reaches a score or its time is up. Compilation is counted.

It steps Python copies of Gymnasium's environments, in turn: 16 of the Box2D LunarLander-v3, or one of the MuJoCo
HalfCheetah-v5. Arguments: a folder, the environment, the score, the number of recent training episodes to average (1 to
100), the seconds, the number of the setting, of which there is one, and a seed.
"""

import os
import sys
import time
from statistics import fmean

import torch
from sbx import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from support.timing import report

STEPS = 10**9
# The zoo's SAC gets the cheaper updates that with_sbx.py times.
CHEAPER = {"train_freq": 8, "gradient_steps": 8, "policy_delay": 2}


def lunar_lander(name, seed):
    settings = {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}
    return PPO("MlpPolicy", make_vec_env(name, 16, seed=seed), seed=seed, **settings)


def half_cheetah(name, seed):
    return SAC("MlpPolicy", make_vec_env(name, seed=seed), learning_starts=10_000, seed=seed, **CHEAPER)


name, score, window, limit = sys.argv[2], float(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5])
seed = int(sys.argv[7])
torch.set_num_threads(1)  # torch only carries the batches, and its idle threads would compete with JAX's
model = {"LunarLander-v3": lunar_lander, "HalfCheetah-v5": half_cheetah}[name](name, seed)
figures = {"return": -float("inf")}
began = float(os.environ["COMMAND_START"])


def unfinished(variables, _):
    # The model has not yet recorded the episodes that ended in this step.
    ended = [info["episode"] for info in variables["infos"] if "episode" in info]
    if ended:
        recent = fmean(episode["r"] for episode in [*model.ep_info_buffer, *ended][-window:])
        figures["return"] = max(figures["return"], recent)
    figures.update(seconds=time.time() - began, steps=model.num_timesteps)
    return figures["return"] < score and figures["seconds"] < limit


model.learn(STEPS, callback=unfinished)
report(figures)
