"""Sample Factory's PPO on Hopper with its own MuJoCo recipe, on two workers: the better of its two modes."""

import tempfile
import time

from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.train import make_runner
from sf_examples.mujoco.train_mujoco import parse_mujoco_cfg, register_mujoco_components
from support.timing import report

WARM_UP, STEPS = 20_000, 150_000


class Clock(AlgoObserver):
    def __init__(self):
        self.readings = {}  # when the learner had first seen each number of steps

    def on_training_step(self, runner, training_iteration_since_resume):
        if (steps := runner.env_steps.get(0, 0)) >= WARM_UP:
            self.readings.setdefault(steps, time.monotonic())


def steps_per_second(asynchronous):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--env=mujoco_hopper --device=cpu --num_workers=2 --num_envs_per_worker=32"
        flags += f" --async_rl={asynchronous} --train_for_env_steps={STEPS}"
        _, runner = make_runner(parse_mujoco_cfg([*flags.split(), f"--train_dir={folder}"]))
        runner.register_observer(clock := Clock())
        runner.init()
        runner.run()
    (first, began), *_, (last, ended) = clock.readings.items()
    return (last - first) / (ended - began)


if __name__ == "__main__":  # its processes import this file
    register_mujoco_components()
    report({"ppo": max(map(steps_per_second, (False, True)))})
