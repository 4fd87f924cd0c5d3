"""`Repertory/LightDark-v0`. A step plans with the given macro-actions, and runs the best one to its end."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

from actors.environments.builtin.light_dark import curves, despot
from actors.environments.builtin.light_dark.belief import Belief
from actors.environments.builtin.light_dark.rules import EXTENT, GOAL_REACH, LIGHT_REACH, MAX_MOVES, SIGHT_SIGMA, Robot
from actors.evaluation.pictures import SIDE
from protocol.errors import InputError
from protocol.transport.packing import Array

Observation = dict[str, Array]
MAX_EXPANSIONS = 100_000


class LightDark(gymnasium.Env[Observation, Array]):
    """An action is a set of macro-actions for the planner, [macros, 6]. `info["value"]` is the planner's value.

    An observation has `context`, [4]: the goal, the light's x and the time used, and `state`, [particles, 2]: samples
    of the belief. Positions are relative to the belief's mean.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self, macros: int = 8, particles: int = 32, expansions: int = 200, render_mode: str | None = None
    ) -> None:
        self.render_mode = render_mode
        for name, value, most in (
            ("macros", macros, 64),
            ("particles", particles, 1024),
            ("expansions", expansions, MAX_EXPANSIONS),
        ):
            if not (isinstance(value, int) and 1 <= value <= most):
                raise InputError(f"env.kwargs.{name} must be a whole number from 1 to {most:,}, not {value!r}")
        self.observation_space = spaces.Dict(  # type: ignore[assignment]
            context=spaces.Box(-np.inf, np.inf, (4,)), state=spaces.Box(-np.inf, np.inf, (particles, 2))
        )
        self.action_space = spaces.Box(-1, 1, (macros, 6))
        self._particles = particles
        self._expansions = expansions

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.robot = Robot(self.np_random)
        self._belief = Belief(self.robot.scene, self.np_random)
        self._noise = self.np_random.normal(0, SIGHT_SIGMA, (despot.SCENARIOS, MAX_MOVES, 2))
        self._trees: list[tuple[int, int]] = []
        self.trail = [self.robot.position[None]]
        return self._observe(), {}

    def step(self, action: Array) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        robot = self.robot
        paths = curves.paths(action)
        starts = self._belief.draw(despot.SCENARIOS)
        problem = despot.Problem(robot.scene, MAX_MOVES - robot.moves, paths, starts, self._noise)
        choice, value, nodes, depth = despot.plan(problem, self._expansions)
        self._trees.append((nodes, depth))
        if choice == despot.STOP:
            reward = robot.stop()
        else:
            self.trail.append(robot.position + paths[choice, : problem.moves_left])
            seen, reward = robot.follow(paths[choice])
            self._belief.update(paths[choice, : len(seen)], seen)
        info: dict[str, Any] = {"value": value}
        ended = choice == despot.STOP or robot.moves == MAX_MOVES
        if ended:
            nodes, depth = np.mean(self._trees, axis=0)
            info["statistics"] = {"success": float(reward > 0), "moves": robot.moves, "nodes": nodes, "depth": depth}
        return self._observe(), reward, ended, False, info

    def render(self) -> Any:
        """Draw the light, the goal, the belief and the true path."""
        scene, image = self.robot.scene, Image.new("RGB", (SIDE, SIDE), "#111827")
        draw, zoom, origin = ImageDraw.Draw(image), SIDE / (4 * EXTENT), SIDE / 2
        left, right = (origin + zoom * (scene.light_x + side * LIGHT_REACH) for side in (-1, 1))
        draw.rectangle((left, 0, right, SIDE), "#fde68a")
        draw.circle((origin + zoom * scene.goal_x, origin + zoom * scene.goal_y), zoom * GOAL_REACH, "#059669")
        draw.point((origin + zoom * self._belief.likely).ravel().tolist(), "#60a5fa")
        draw.line((origin + zoom * np.concatenate(self.trail)).ravel().tolist(), "#f87171", 2)
        return np.asarray(image)

    def _observe(self) -> Observation:
        scene, mean = self.robot.scene, self._belief.mean
        context = np.array([scene.goal_x - mean[0], scene.goal_y - mean[1], scene.light_x - mean[0], 0.0]) / EXTENT
        context[-1] = 2 * self.robot.moves / MAX_MOVES - 1
        particles = self._belief.draw(self._particles) - mean
        return {"context": context.astype(np.float32), "state": particles.astype(np.float32)}
