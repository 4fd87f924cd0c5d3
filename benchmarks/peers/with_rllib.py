"""RLlib's IMPALA and PPO on CartPole, fitted to two cores: native vector environments, and a local learner."""

import os
import time

import ray
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from support.timing import rate, report

SECONDS, BATCH = 10, 512
updates = []


class Counting(IMPALATorchLearner):
    def apply_gradients(self, gradients):
        super().apply_gradients(gradients)
        updates.append(time.time())


os.environ.update(RAY_worker_niceness="0")
ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
algorithm = (
    IMPALAConfig()
    .environment("CartPole-v1")
    .env_runners(
        num_env_runners=1,
        num_envs_per_env_runner=16,  # 64 were slower, and its state server no faster
        gym_env_vectorize_mode="vector_entry_point",
        rollout_fragment_length=32,
    )
    .learners(num_learners=0, learner_class=Counting)
    .training(train_batch_size_per_learner=BATCH)
    .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="relu", vf_share_layers=True))
    .reporting(min_time_s_per_iteration=2)
    .build_algo()
)


while not updates:
    algorithm.train()
before, began = len(updates), time.monotonic()
while time.monotonic() < began + SECONDS:
    algorithm.train()
steps_per_second = BATCH * (len(updates) - before) / (time.monotonic() - began)
algorithm.stop()


def ppo(runners):
    """Steps per second with 32 environments, in this many runners or, with none, in the learner's process."""
    algorithm = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=32 // max(runners, 1),
            num_cpus_per_env_runner=0,
            gym_env_vectorize_mode="vector_entry_point",
        )
        .training(train_batch_size_per_learner=2048, minibatch_size=256, num_epochs=4, use_kl_loss=False, lr=3e-4)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
        .build_algo()
    )
    speed = rate(lambda: algorithm.train()["env_runners"]["num_env_steps_sampled"], SECONDS / 2)
    algorithm.stop()
    return speed


first_update = updates[0] - float(os.environ["COMMAND_START"])
report({"impala": steps_per_second, "first update": first_update, "ppo": max(map(ppo, (0, 2)))})
ray.shutdown()
