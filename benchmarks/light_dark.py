"""Learned macro-actions against random curves and straight lines, on the same episodes with the same planner.

It trains RUN first, unless that exists, and draws some paths in RUN/paths.png.
"""

import argparse
import tomllib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from commands import ask, cost_line, train
from matplotlib import pyplot

import repertory
from actors.environments.builtin.light_dark import rules
from actors.environments.builtin.light_dark.task import LightDark, Observation
from protocol.transport.packing import Array

Proposer = Callable[[Observation], Array]
DRAWN = 6


def lines(first: float) -> Array:
    """Eight straight macro-actions as [8, 6] control points, evenly spread from the heading `first`, in radians."""
    headings = first + np.arange(8) * np.pi / 4
    ends = np.stack([np.cos(headings), np.sin(headings)], axis=1)
    return np.concatenate([ends, 2 * ends, 3 * ends], axis=1)


def play(env: LightDark, propose: Proposer, seed: int) -> float:
    """Play one episode with the macro-actions that `propose` gives. Returns the undiscounted return."""
    observation, _ = env.reset(seed=seed)
    score = 0.0
    ended = False
    while not ended:
        observation, reward, ended, _, _ = env.step(propose(observation))
        score += reward
    return score


def draw(env: LightDark, proposers: dict[str, Proposer], path: Path) -> None:
    figure, panels = pyplot.subplots(len(proposers), DRAWN, figsize=(2.6 * DRAWN, 2.8 * len(proposers)))
    for row, (name, propose) in zip(panels, proposers.items(), strict=True):
        row[0].set_ylabel(name)
        for seed, panel in enumerate(row):
            score, scene = play(env, propose, seed), env.robot.scene
            panel.axvspan(scene.light_x - rules.LIGHT_REACH, scene.light_x + rules.LIGHT_REACH, color="gold")
            panel.add_patch(pyplot.Circle((scene.goal_x, scene.goal_y), rules.GOAL_REACH, color="lightgreen"))
            panel.plot(*np.concatenate(env.trail).T, "-", *env.trail[0].T, "ko", *env.robot.position, "rx")
            panel.set(xlim=(-8, 8), ylim=(-8, 8), aspect=1, xticks=[], yticks=[], title=f"{score:.1f}")
    figure.savefig(path, dpi=70, bbox_inches="tight")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("--episodes", type=int, default=1000)
arguments, flags = parser.parse_known_args()
run = arguments.run
seconds = ask("status", run)["seconds"] if run.exists() else train("magic-light-dark", run, *flags)
print(cost_line(run, seconds), flush=True)

environment = LightDark(**tomllib.loads((run / "config.toml").read_text())["env"]["kwargs"])
random = np.random.default_rng(0)
rivals: dict[str, Proposer] = {
    "learned": repertory.load(run).act,
    "random curves": lambda _: random.normal(size=(8, 6)),
    **{f"lines from {degrees}°": lambda _, at=degrees: lines(np.radians(at)) for degrees in (0, 11.25, 22.5, 33.75)},
    "lines, one at the goal": lambda seen: lines(np.arctan2(seen["context"][1], seen["context"][0])),
}
scores = {}
for name, proposer in rivals.items():
    own = scores[name] = np.array([play(environment, proposer, seed) for seed in range(arguments.episodes)])
    lead = scores["learned"] - own
    error, lead_error = (values.std() / len(own) ** 0.5 for values in (own, lead))
    print(
        f"{name}: {own.mean():.1f} ± {error:.1f}, success {(own > 0).mean():.1%}, "
        f"behind the learned by {lead.mean():.1f} ± {lead_error:.1f} (standard errors)",
        flush=True,
    )
best = max((name for name in rivals if name.startswith("lines")), key=lambda name: scores[name].mean())
draw(environment, {name: rivals[name] for name in ("learned", "random curves", best)}, run / "paths.png")
