"""The PPO of rl_games on CartPole, on the CPU: 32 or 512 environments of 64 steps, and 4 epochs of 8 minibatches.

It has two tanh networks of 64x64, and steps EnvPool's CartPole, which is written in C++. Each figure is the best of one
and two threads, with and without `torch.compile`. Compilation and logging are not timed.
Unlike the other libraries, it does not shuffle the steps between epochs.
"""

import shutil
import tempfile

import torch
from rl_games.common.algo_observer import AlgoObserver
from rl_games.torch_runner import Runner
from support.timing import rate, report

NETWORK = {
    "name": "actor_critic",
    "separate": True,
    "space": {"discrete": {}},
    "mlp": {"units": [64, 64], "activation": "tanh", "initializer": {"name": "default"}},
}


def make_agent(environments, folder):
    config = {"name": "cartpole", "train_dir": folder, "device": "cpu", "reward_shaper": {}}
    config |= {"env_name": "envpool", "env_config": {"env_name": "CartPole-v1", "env_type": "gymnasium"}}
    config |= {"num_actors": environments, "horizon_length": 64, "mini_epochs": 4, "minibatch_size": environments * 8}
    config |= {"learning_rate": 3e-4, "lr_schedule": None, "truncate_grads": True, "grad_norm": 0.5}
    config |= {"gamma": 0.99, "tau": 0.95, "e_clip": 0.2, "clip_value": False, "critic_coef": 1, "entropy_coef": 0.01}
    config |= {"normalize_advantage": True, "normalize_input": False}
    parts = {"algo": {"name": "a2c_discrete"}, "model": {"name": "discrete_a2c"}, "network": NETWORK}
    runner = Runner(AlgoObserver())  # the default observer loops over finished episodes, only to log them
    runner.load({"params": {"seed": 1, "config": config, **parts}})
    agent = runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params)
    agent.init_tensors()
    agent.obs = agent.env_reset()
    return agent


def ppo(environments, folder):
    agent = make_agent(environments, folder)

    def learn():
        agent.train_epoch()
        return agent.curr_frames

    def with_threads(count):
        torch.set_num_threads(count)
        return rate(learn)

    rates = [with_threads(1), with_threads(2)]
    if shutil.which("g++"):  # which `torch.compile` needs on a CPU
        torch.compiler.reset()
        agent.model = torch.compile(agent.model, dynamic=False)
        rates += [with_threads(1), with_threads(2)]
    return max(rates)


torch.distributions.Distribution.set_default_validate_args(False)
with tempfile.TemporaryDirectory() as folder:
    report({"ppo": ppo(32, folder), "ppo 512": ppo(512, folder)})
