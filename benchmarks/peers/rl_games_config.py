"""rl_games with its own config for EnvPool's Hopper, on the CPU, until it reaches a score or its time is up.

Its arguments are those of sbx_zoo.py. The setting's number is its threads less one. `torch.compile` is off, as it takes
longer than it saves here.
"""

import os
import sys
import tempfile
import time
from importlib.resources import files

import torch
import yaml
from rl_games.common.algo_observer import AlgoObserver
from rl_games.torch_runner import Runner
from support.timing import report

score, window, limit = float(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5])
threads, seed = int(sys.argv[6]) + 1, int(sys.argv[7]) + 1  # it takes a seed of 0 for none
began = float(os.environ["COMMAND_START"])
tree = yaml.safe_load((files("rl_games") / "configs/mujoco/hopper_envpool.yaml").read_text())
tree["params"]["seed"] = seed
config = tree["params"]["config"]
config["env_config"] |= {"seed": seed, "env_type": "gymnasium"}
figures = {"return": -float("inf")}


class Finish(AlgoObserver):
    def after_init(self, agent):
        self.agent = agent

    def after_print_stats(self, frame, *_):
        rewards = self.agent.game_rewards
        if rewards.current_size:
            figures["return"] = max(figures["return"], float(rewards.get_mean()[0]))
        figures.update(seconds=time.time() - began, steps=frame)
        if figures["return"] >= score or figures["seconds"] > limit:
            report(figures)
            sys.exit()


with tempfile.TemporaryDirectory() as folder:
    config |= {"train_dir": folder, "device": "cpu", "games_to_track": window, "max_epochs": -1, "print_stats": False}
    runner = Runner(Finish())
    runner.load(tree)
    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params).train()
