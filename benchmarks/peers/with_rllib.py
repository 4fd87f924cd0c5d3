"""RLlib's IMPALA on CartPole, fitted to two cores: one runner of native vector environments, and a local learner."""

import os
import time

import ray
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from timing import report

SECONDS = 10

ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
algorithm = (
    IMPALAConfig()
    .environment("CartPole-v1")
    .env_runners(
        num_env_runners=1,
        num_envs_per_env_runner=int(os.environ.get("ENVS", 16)),
        gym_env_vectorize_mode="vector_entry_point",
        rollout_fragment_length=32,
    )
    .learners(num_learners=0)
    .training(train_batch_size_per_learner=512)
    .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="relu", vf_share_layers=True))
    .reporting(min_time_s_per_iteration=0.25)
    .build_algo()
)


def trained():
    return algorithm.train().get("learners", {}).get("__all_modules__", {}).get("num_env_steps_trained_lifetime", 0)


def sampled():
    return algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]


while not trained():
    pass
first_update = time.time() - float(os.environ["COMMAND_START"])
algorithm.config._is_frozen, algorithm.config.min_time_s_per_iteration = False, 2
before, began = sampled(), time.monotonic()
while time.monotonic() < began + SECONDS:
    after = sampled()
report({"impala": (after - before) / (time.monotonic() - began), "first update": first_update})
algorithm.stop()
ray.shutdown()
