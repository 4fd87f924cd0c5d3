"""What IQL and cloning make of logs alone, and how fine-tuning goes on from there.

    python benchmarks/logs.py pendulum|hopper|fine-tuning|without-logs --out DIR [--seeds 0 1]

All runs are serial. A run or a data set that DIR holds already is not made again.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import minari
import numpy as np
from demonstrations import train

import repertory

HOPPER_LOG_SCORE = 1500
HOPPER_LOG_STEPS = 200_000
HOPPER_GOAL = 3000
NOISE = 0.1  # its standard deviation, in the action's units
EVERY = 2500  # steps between evaluations


def episodes(env, act, steps) -> Iterator[dict]:
    while steps > 0:
        observations, actions, rewards = [env.reset()[0]], [], []
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(act(observations[-1]))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        steps -= len(rewards)
        yield {"observations": observations, "actions": actions, "rewards": rewards, "terminated": terminated}


def noisy(agent, space):
    random = np.random.default_rng(0)
    return lambda seen: np.clip(agent.act(seen) + random.normal(0, NOISE, space.shape), space.low, space.high)


def stored(name, env, logged):
    env.reset(seed=1000)
    env.action_space.seed(1000)
    repertory.create_dataset(name, logged, observation_space=env.observation_space, action_space=env.action_space)


def score(run, env, **options):
    return repertory.evaluate(run, 100, env=env, sample=False, **options)["mean_return"]


def offline(out, name, env, seeds):
    """Both learn without the environment, which only scores them afterwards."""
    print(f"{name} has a mean return of {np.mean([one.rewards.sum() for one in minari.load_dataset(name)]):.0f}")
    for seed in seeds:
        for preset in ("bc", "iql"):
            run = train(preset, out / f"{name}-{preset}-{seed}", seed=seed, dataset=name)
            print(f"seed {seed}: {preset} scores {score(run, env):.0f}", flush=True)


def pendulum(out, seeds):
    """100 random episodes, and 100 of a trained policy."""
    name, env = "pendulum-v0", gymnasium.make("Pendulum-v1")
    if name not in minari.list_local_datasets():
        good = repertory.load(train("sac", out / "pendulum", env=env.spec.id, settings={"stop.steps": 50_000}))
        players = (lambda _: env.action_space.sample(), good.act)
        stored(name, env, (episode for act in players for episode in episodes(env, act, 20_000)))
    offline(out, name, env.spec.id, seeds)


def hopper(out, seeds):
    """The logs are of the first policy of a `sac` run that scores HOPPER_LOG_SCORE."""
    name, env = "hopper-v0", gymnasium.make("Hopper-v5")
    if name not in minari.list_local_datasets():
        settings = {"stop.score": HOPPER_LOG_SCORE, "evaluation.every": EVERY}
        run = train("sac", out / "hopper", env=env.spec.id, settings=settings)
        print(f"The logged policy scores {score(run, None, checkpoint='best'):.0f} without noise", flush=True)
        act = noisy(repertory.load(run, "best", sample=False), env.action_space)
        stored(name, env, episodes(env, act, HOPPER_LOG_STEPS))
    offline(out, name, env.spec.id, seeds)


def to_goal(out, seed, steps, **options):
    settings = {"stop.score": HOPPER_GOAL, "stop.steps": steps, "evaluation.every": EVERY}
    run = train("sac-efficient", out, env="Hopper-v5", seed=seed, settings=settings, **options)
    rows = run.metrics("evaluation")
    reached = [row["env_steps"] for row in rows if row["episodes"] == 100 and row["mean_return"] >= HOPPER_GOAL]
    result = f"{reached[0]:,} steps" if reached else f"not within {steps:,} steps"
    print(f"seed {seed}: {result}. Its evaluations: {[round(row['mean_return']) for row in rows]}", flush=True)


def fine_tuning(out, seeds):
    """It needs what `hopper` has left in the folder."""
    for seed in seeds:
        start = out / f"hopper-v0-iql-{seed}"
        to_goal(out / f"tuned-{seed}", seed, 50_000, dataset="hopper-v0", init_from=start)


def without_logs(out, seeds):
    for seed in seeds:
        to_goal(out / f"without-logs-{seed}", seed, 100_000)


if __name__ == "__main__":
    parts = {part.__name__.replace("_", "-"): part for part in (pendulum, hopper, fine_tuning, without_logs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1])
    arguments = parser.parse_args()
    os.environ["MINARI_DATASETS_PATH"] = str(arguments.out.absolute() / "datasets")
    parts[arguments.part](arguments.out, arguments.seeds)
