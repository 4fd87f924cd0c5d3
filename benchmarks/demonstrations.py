"""What recorded episodes are worth: to behaviour cloning, to PPO that starts from a clone, and to DQN.

    python benchmarks/demonstrations.py cloning --out DIR [--env ENV] [--seeds 3] [--steps 100000]
    python benchmarks/demonstrations.py dqn --out DIR [--seeds 3] [--steps 500000]

All runs are serial. A run that DIR holds already is not trained again.
"""

import argparse
import io
import os
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

import minari
import numpy as np
from support.commands import REPERTORY

import repertory

EPISODES = 20
MOUNTAIN_CAR_GOAL = -120


def train(preset, out, **options):
    with redirect_stdout(io.StringIO()):
        return repertory.train(preset, out=out, serial=True, resume=True, **options)


def demonstrations(expert, name):
    """Record the expert, and check that each episode replays in the real environment to the same rewards."""
    if name not in minari.list_local_datasets():
        subprocess.check_call([*REPERTORY, "dataset", "record", expert, name, f"--episodes={EPISODES}", "--seed=1000"])
    dataset = minari.load_dataset(name)
    env = dataset.recover_environment()
    for episode, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(EPISODES)), strict=True):
        env.reset(seed=metadata["seed"])
        assert [env.step(action)[1] for action in episode.actions] == episode.rewards.tolist()
    print(f"{dataset.total_steps:,} steps replay to the same rewards")
    return name


def cloning(out, env, seeds, steps):
    name = demonstrations(train("ppo", out / "expert", env=env, settings={"stop.steps": steps}), "expert-v0")
    for seed in seeds:
        clone = train("bc", out / f"clone-{seed}", env=env, seed=seed, dataset=name)
        print(f"seed {seed}: the clone scores {repertory.evaluate(clone, 100)['mean_return']:.1f}", flush=True)
        settings = {"stop.steps": steps // 2, "evaluation.every": steps // 20}
        tuned = train("ppo", out / f"tuned-{seed}", env=env, seed=seed, init_from=clone, settings=settings)
        scores = [round(row["mean_return"]) for row in tuned.metrics("evaluation")]
        print(f"seed {seed}: PPO from the clone scores {scores}", flush=True)


def dqn(out, seeds, steps):
    """The expert is the best of the runs without demonstrations."""
    settings = {"stop.score": MOUNTAIN_CAR_GOAL, "stop.steps": steps, "evaluation.every": 5000}

    def runs(label, dataset):
        for seed in seeds:
            run = train(
                "dqn", out / f"{label}-{seed}", env="MountainCar-v0", seed=seed, dataset=dataset, settings=settings
            )
            full = [row for row in run.metrics("evaluation") if row["episodes"] == 100]
            reached = [row["env_steps"] for row in full if row["mean_return"] >= MOUNTAIN_CAR_GOAL]
            result = f"{reached[0]:,} steps" if reached else f"not within {steps:,} steps"
            print(f"seed {seed}, {label} demonstrations: {result}", flush=True)
            yield run

    without = list(runs("without", None))
    expert = without[np.argmax([repertory.evaluate(run, 100)["mean_return"] for run in without])]
    list(runs("with", demonstrations(expert, "mountain-car-v0")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["cloning", "dqn"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--env", default="CartPole-v1", help="for cloning")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="the budget of the expert, and of each run of DQN")
    arguments = parser.parse_args()
    os.environ["MINARI_DATASETS_PATH"] = str(arguments.out.absolute() / "datasets")
    if arguments.part == "cloning":
        cloning(arguments.out, arguments.env, range(arguments.seeds), arguments.steps or 100_000)
    else:
        dqn(arguments.out, range(arguments.seeds), arguments.steps or 500_000)
