"""RLlib's IMPALA on CartPole, fitted to two cores: one runner of native vector environments, and a local learner."""

import os
import time

import ray
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from timing import report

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
report({"impala": steps_per_second, "first update": updates[0] - float(os.environ["COMMAND_START"])})
algorithm.stop()
ray.shutdown()
