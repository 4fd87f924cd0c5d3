"""Repertory's side of the training comparisons: real runs, with the peers' networks and batches.

CartPole is Gymnasium's vectorised one, in NumPy. As with the peers that use JAX, the time to compile is left out.
"""

import time
from contextlib import suppress

import psutil
from support.commands import scratch_training
from support.timing import report

import repertory

ENDLESS = "evaluation.episodes=0 stop.steps=0 stop.score=inf learner.log_seconds=0.25 learner.compile=true"
IMPALA = "algorithm.layer_norm=false algorithm.unroll_length=32 learner.batch_size=16"
# The preset has 32 environments, batches of 2,048 steps, 4 epochs of 8 minibatches, and two networks of 64x64.
PPO = "env.id=CartPole-v1 algorithm.normalize_observations=false learner.learning_rate=3e-4"
SAC = (
    "env.id=HalfCheetah-v5 replay.min_size=1000 replay.samples_per_insert=256 algorithm.n_step=1 algorithm.muon=0 "
    "algorithm.layer_norm=false algorithm.normalize_observations=false algorithm.normalize_rewards=false"
)
QUIET_SECONDS = 4


def wait_until_compiled(process):
    quiet_since = time.monotonic()
    while time.monotonic() < quiet_since + QUIET_SECONDS:
        time.sleep(0.5)
        with suppress(psutil.Error):
            children = psutil.Process(process.pid).children(recursive=True)
            if any("protocol.compiling.inductor" in child.cmdline() for child in children):
                quiet_since = time.monotonic()


def steps_of(status):
    return status["env_steps"]


def updates_of(status):
    """With one update a step, these count the steps more finely than their chunks do."""
    return status["tables"]["steps"]["sampled"] / 256


def speed(preset, settings, count=steps_of):
    """A run's steps per second, and the seconds from its command to its first update."""
    began = time.monotonic()
    with scratch_training(preset, f"{ENDLESS} {settings}") as (run, process):
        first_update = time.monotonic() - began
        with repertory.connect(run / "connection.json") as replay:
            wait_until_compiled(process)
            before, began = count(replay.status()), time.monotonic()
            time.sleep(8)
            return (count(replay.status()) - before) / (time.monotonic() - began), first_update


def ppo(copies):
    return speed("ppo", f"{PPO} actors.count=1 actors.environments={copies} learner.batch_size={copies}")[0]


def sac(width):
    widths = f"algorithm.hidden=[{width},{width}] algorithm.critic_hidden=[{width},{width}]"
    return speed("sac", f"{SAC} {widths}", updates_of)[0]


def main() -> None:
    figures = {"ppo": ppo(32), "ppo 512": ppo(512), "sac 128": sac(128), "sac 256": sac(256)}
    figures["impala"], figures["first update"] = speed("impala-cartpole", IMPALA)
    report(figures)


if __name__ == "__main__":
    main()
