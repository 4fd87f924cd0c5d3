"""Repertory's side of the training comparisons: real runs on CartPole, with the peers' networks and batches."""

import time

from support.commands import scratch_training
from support.timing import report

import repertory

ENDLESS = "evaluation.episodes=0 stop.steps=0 stop.score=inf learner.log_seconds=0.25"
IMPALA = "algorithm.layer_norm=false algorithm.unroll_length=32 learner.batch_size=16"
# The preset has 32 environments, batches of 2,048 steps, 4 epochs of 8 minibatches, and two networks of 64x64.
PPO = "env.id=CartPole-v1 algorithm.normalize_observations=false learner.learning_rate=3e-4"


def speed(preset, settings):
    """A run's steps per second, and the seconds from its command to its first update."""
    began = time.monotonic()
    with scratch_training(preset, f"{ENDLESS} {settings}") as (run, _):
        first_update = time.monotonic() - began
        with repertory.connect(run / "connection.json") as replay:
            time.sleep(2)
            before, began = replay.status()["env_steps"], time.monotonic()
            time.sleep(8)
            return (replay.status()["env_steps"] - before) / (time.monotonic() - began), first_update


def main() -> None:
    impala, first_update = speed("impala-cartpole", IMPALA)
    ppo = max(speed("ppo", f"{PPO} actors.count={count} actors.environments={32 // count}")[0] for count in (1, 2))
    report({"impala": impala, "first update": first_update, "ppo": ppo})


if __name__ == "__main__":
    main()
