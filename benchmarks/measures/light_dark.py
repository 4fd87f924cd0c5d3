"""Measures of the macro-actions that a run of Light-Dark has learned."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from support.commands import env_settings

import repertory
from actors.environments.builtin.light_dark import rules
from actors.environments.builtin.light_dark.task import LightDark, Observation
from measures.figure import Figure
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
    from matplotlib import pyplot  # here, so that the other measures work without it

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


def macro_actions(run: Path, episodes: int = 1000) -> Iterator[Figure]:
    """Learned macro-actions against random curves and straight lines, on the same episodes with the same planner.

    Returns come with their standard errors. Some paths are drawn in the run's `paths.png`.
    """
    env = LightDark(**env_settings(run)["kwargs"])
    random = np.random.default_rng(0)
    rivals: dict[str, Proposer] = {
        "Learned": repertory.load(run).act,
        "Random curves": lambda _: random.normal(size=(8, 6)),
        **{f"Lines from {angle}°": lambda _, at=angle: lines(np.radians(at)) for angle in (0, 11.25, 22.5, 33.75)},
        "Lines, one at the goal": lambda seen: lines(np.arctan2(seen["context"][1], seen["context"][0])),
    }
    scores = {}
    for name, proposer in rivals.items():
        own = scores[name] = np.array([play(env, proposer, seed) for seed in range(episodes)])
        yield Figure(f"{name}: return", own.mean(), ".1f", own.std() / episodes**0.5)
        yield Figure(f"{name}: success", (own > 0).mean(), ".1%")
        if name != "Learned":
            lead = scores["Learned"] - own
            yield Figure(f"{name}: behind the learned by", lead.mean(), ".1f", lead.std() / episodes**0.5)
    best = max((name for name in rivals if name.startswith("Lines")), key=lambda name: scores[name].mean())
    draw(env, {name: rivals[name] for name in ("Learned", "Random curves", best)}, run / "paths.png")
