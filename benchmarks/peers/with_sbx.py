"""SBX's PPO on CartPole and SAC on HalfCheetah, timed after compilation.

PPO has 32 or 512 environments of 64 steps, 4 epochs of 8 minibatches, and two tanh networks of 64x64. It steps
Gymnasium's vectorised NumPy CartPole, through an adapter. The figure "ppo copies" is for what SBX steps without one:
32 Python copies of Gymnasium's CartPole, in turn.

SAC has batches of 256, one update a step, and a policy step for every two. It steps copies of Gymnasium's MuJoCo
HalfCheetah-v5, in turn.
"""

import gymnasium
import jax
import numpy as np
import torch
from sbx import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv
from support.timing import rate, report

# SAC's environments, and the steps that each takes before one compiled call makes the updates for all of those steps.
SAC_ROUNDS = [(1, 8), (32, 1)]


class VectorisedCartPole(VecEnv):
    """Gymnasium's NumPy CartPole as a `VecEnv`. An environment resets in the step after its episode's last."""

    def __init__(self, count):
        self.batch = gymnasium.make_vec("CartPole-v1", count, vectorization_mode="vector_entry_point")
        super().__init__(count, self.batch.single_observation_space, self.batch.single_action_space)

    def reset(self):
        return self.batch.reset(seed=0)[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.batch.step(self.actions)
        infos = [{}] * self.num_envs
        for index in np.flatnonzero(truncated & ~terminated):
            infos[index] = {"TimeLimit.truncated": True, "terminal_observation": observations[index]}
        return observations, rewards, terminated | truncated, infos

    def get_attr(self, name, indices=None):
        return [getattr(self.batch, name)] * self.num_envs

    def close(self):
        self.batch.close()

    # Abstract in `VecEnv`, and never called by training.
    set_attr = env_method = env_is_wrapped = None


def python_copies(name, count):
    return make_vec_env(name, count, seed=0, env_kwargs={"disable_env_checker": True})


def speed(model, steps):
    """Steps per second over calls that each learn for `steps`. The first call compiles, and is not timed."""
    model.set_logger(Logger(None, []))  # or else every call makes a folder for logs

    def learn():
        before = model.num_timesteps
        return model.learn(steps, log_interval=None, reset_num_timesteps=False).num_timesteps - before

    return rate(learn)


def ppo(environments):
    steps = 64 * environments.num_envs
    policy = {"net_arch": [64, 64], "activation_fn": jax.nn.tanh}
    model = PPO("MlpPolicy", environments, n_steps=64, batch_size=steps // 8, n_epochs=4, policy_kwargs=policy, seed=0)
    return speed(model, steps)


def sac(width, count, steps):
    settings = {"batch_size": 256, "train_freq": steps, "gradient_steps": count * steps, "policy_delay": 2}
    settings |= {"learning_starts": 0, "policy_kwargs": {"net_arch": [width, width]}}
    return speed(SAC("MlpPolicy", python_copies("HalfCheetah-v5", count), seed=0, **settings), 128)


torch.set_num_threads(1)  # torch only carries the batches, and its idle threads would compete with JAX's
figures = {"ppo": ppo(VectorisedCartPole(32)), "ppo 512": ppo(VectorisedCartPole(512))}
figures["ppo copies"] = ppo(python_copies("CartPole-v1", 32))
for width in (128, 256):
    figures[f"sac {width}"] = max(sac(width, count, steps) for count, steps in SAC_ROUNDS)
report(figures)
