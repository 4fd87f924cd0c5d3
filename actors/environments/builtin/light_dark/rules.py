"""The rules of Light-Dark: a robot that sees its position only in a strip of light must stop on its goal."""

from typing import NamedTuple

import numba
import numpy as np

from protocol.transport.packing import Array

EXTENT = 4.0  # scenes are drawn from a square of this half-width
SEPARATION = 4.0  # the least distance between any two of the start, the goal and the light
START_SIGMA = 1.0  # the standard deviation of the true start around the scene's
MOVE = 0.5  # the length of one move
MOVE_COST = 0.1
MAX_MOVES = 60
LIGHT_REACH = 0.3  # the half-width of the lit strip
SIGHT_SIGMA = 0.1  # the standard deviation of a position seen in the light
GOAL_REACH = 0.5  # the goal's radius
PRIZE = 100.0  # won by stopping on the goal, and lost by stopping elsewhere or running out of moves
GAMMA = 0.98


class Scene(NamedTuple):
    """What the robot knows from the start."""

    start_x: float
    start_y: float
    goal_x: float
    goal_y: float
    light_x: float


def draw_scene(random: np.random.Generator) -> Scene:
    """Draw a scene by rejection sampling, 64 candidates at a time."""
    while True:
        x, y, goal_x, goal_y, light = drawn = random.uniform(-EXTENT, EXTENT, (5, 64))
        apart = np.minimum.reduce([np.hypot(x - goal_x, y - goal_y), abs(x - light), abs(goal_x - light)])
        fitting = np.flatnonzero(apart >= SEPARATION)
        if len(fitting):
            return Scene(*drawn[:, fitting[0]].tolist())


@numba.njit(cache=True)
def is_lit(scene: Scene, x: float) -> bool:
    return abs(x - scene.light_x) <= LIGHT_REACH


@numba.njit(cache=True)
def goal_distance(scene: Scene, x: float, y: float) -> float:
    return float(np.sqrt((x - scene.goal_x) ** 2 + (y - scene.goal_y) ** 2))


@numba.njit(cache=True)
def stop_reward(scene: Scene, x: float, y: float) -> float:
    return PRIZE if goal_distance(scene, x, y) <= GOAL_REACH else -PRIZE


class Robot:
    """The true state of one episode."""

    def __init__(self, random: np.random.Generator) -> None:
        self.scene = draw_scene(random)
        self.position = random.normal(self.scene[:2], START_SIGMA)
        self.moves = 0
        self._noise = random.normal(0, SIGHT_SIGMA, (MAX_MOVES, 2))

    def follow(self, path: Array) -> tuple[Array, float]:
        """Move along `path`, the offset after each move as [moves, 2], until it ends or the moves run out.

        Returns the position seen after each move made, with NaN in the dark, and the total reward.
        """
        points = self.position + path[: MAX_MOVES - self.moves]
        seen = points + self._noise[self.moves : self.moves + len(points)]
        seen[abs(points[:, 0] - self.scene.light_x) > LIGHT_REACH] = np.nan
        self.position = points[-1]
        self.moves = self.moves + len(points)
        if self.moves == MAX_MOVES:
            return seen, -MOVE_COST * (len(points) - 1) - PRIZE
        return seen, -MOVE_COST * len(points)

    def stop(self) -> float:
        return stop_reward(self.scene, *self.position)
