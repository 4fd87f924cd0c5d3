"""Whether `repertory diagnose` names what was broken on purpose, and says nothing of sound runs.

    python benchmarks/diagnoses.py OUT [PATTERN]

All runs are serial. A run that OUT holds already is not trained again.
"""

import argparse
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from demonstrations import train
from support.commands import ask

import repertory

BUDGET = "The score was still rising"
POLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
HIDE_VELOCITIES = "support.cartpoles:hide_velocities"


def broken(kind, id, **kwargs):
    return {"env.id": f"support.broken:{kind}", "env.kwargs": {"id": id, **kwargs}}


# By name: the preset, its steps, its changes, and words of the first finding's cause.
BROKEN = {
    "blind": ("dqn", 30_000, broken("blind", POLE), "never varies"),
    "unpaid": ("sac", 20_000, broken("paying", PENDULUM, factor=0), "always 0"),
    "numb": ("sac", 20_000, broken("numb", PENDULUM), "change nothing"),
    "wrong-sign": ("ppo", 60_000, broken("paying", POLE, factor=-1), "ending early"),
    "short-horizon": ("dqn", 30_000, {"env.id": POLE, "algorithm.gamma": 0.3}, "horizon"),
    "hasty": ("ppo", 60_000, {"env.id": POLE, "learner.learning_rate": 0.5}, "too high"),
    "timid": ("sac", 20_000, {"env.id": PENDULUM, "learner.learning_rate": 1e-7}, "too low"),
    "dropout": ("ppo", 60_000, {"env.id": POLE, "algorithm.body": "support.broken:Dropping"}, "other probabilities"),
    "cut-off": ("ppo", 150_000, {"env.id": POLE, "evaluation.max_steps": 30, "evaluation.every": 10_000}, "Evaluation"),
    "diverging": (
        "dqn",
        30_000,
        {"env.id": POLE, "algorithm": {"gamma": 1, "target_period": 0, "layer_norm": False, "n_step": 1}},
        "diverge",
    ),
    "collapsed": (
        "ppo",
        60_000,
        {"env.id": "LunarLander-v3", "learner.learning_rate": 0.015}
        | {"algorithm": {"entropy_bonus": 0, "clip": 10, "epochs": 20}},
        "exploring",
    ),
    "stale": ("ppo", 60_000, broken("Stale", POLE), "No step changes"),
    "forgetful": ("impala", 200_000, {"env.id": POLE, "env.wrappers": [HIDE_VELOCITIES]}, "hides part"),
    "cut-short": ("ppo", 60_000, {"env.id": "Hopper-v5"}, "still rising"),
}
SOUND = {
    env: (preset, steps, {"env.id": env}, None)
    for preset, steps, env in (
        ("ppo", 100_000, POLE),
        ("ppo", 100_000, "Acrobot-v1"),
        ("ppo", 100_000, "FrozenLake-v1"),
        ("ppo", 100_000, "InvertedPendulum-v5"),
        ("ppo", 100_000, "Reacher-v5"),
        ("ppo", 100_000, "Walker2d-v5"),
        ("dqn", 40_000, "Blackjack-v1"),
        ("dqn", 40_000, "CliffWalking-v1"),
        ("dqn", 40_000, "LunarLander-v3"),
        ("dqn", 40_000, "Taxi-v4"),
        ("sac", 20_000, PENDULUM),
        ("sac", 20_000, "HalfCheetah-v5"),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("pattern", nargs="?", default="*")
    arguments = parser.parse_args()
    for name, (preset, steps, changes, words) in (BROKEN | SOUND).items():
        if not fnmatch(name, arguments.pattern):
            continue
        out = arguments.out / name
        if not out.exists():
            with suppress(repertory.RunError):
                train(preset, out, settings={"stop.steps": steps, "learner.log_seconds": 1} | changes)
        causes = [finding["cause"] for finding in ask("diagnose", out)["findings"]]
        right = bool(causes) and words in causes[0] if words else all(cause.startswith(BUDGET) for cause in causes)
        print(f"{'right' if right else 'WRONG'}  {preset} {name}: {causes}", flush=True)


if __name__ == "__main__":
    main()
