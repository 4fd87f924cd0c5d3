"""A particle filter over the robot's position."""

import numba
import numpy as np

from actors.environments.builtin.light_dark.rules import SIGHT_SIGMA, START_SIGMA, Scene, is_lit
from protocol.transport.packing import Array

PARTICLES = 1024
# With fewer particles' worth of weight left, the filter has lost the robot.
FEWEST_EFFECTIVE = 4.0


class Belief:
    """Moves have no noise, so particles only shift and lose weight, and none is resampled until nearly all are dead."""

    def __init__(self, scene: Scene, random: np.random.Generator) -> None:
        self._scene, self._random = scene, random
        self._points = START_SIGMA * random.standard_normal((PARTICLES, 2)) + scene[:2]
        self._weights = np.full(PARTICLES, 1 / PARTICLES)

    @property
    def mean(self) -> Array:
        return np.asarray(self._weights @ self._points)

    @property
    def likely(self) -> Array:
        return np.asarray(self._points[self._weights > self._weights.max() / 100])

    def draw(self, count: int) -> Array:
        """[count, 2], by systematic sampling."""
        shares = (np.arange(count) + self._random.random()) / count
        return np.asarray(self._points[np.minimum(self._weights.cumsum().searchsorted(shares), PARTICLES - 1)])

    def update(self, path: Array, seen: Array) -> None:
        """After the moves of `path`. `seen` has NaN for "dark"."""
        weights = self._weights * _likelihoods(self._scene, self._points, path, seen)
        if weights.sum() ** 2 <= FEWEST_EFFECTIVE * (weights @ weights):
            weights = self._recover(path, seen)
        self._points += path[-1]
        self._weights = weights / weights.sum()

    def _recover(self, path: Array, seen: Array) -> Array:
        """New particles: about where the sightings put the path's start, or else spread wide about the old mean."""
        starts = (seen - path)[~np.isnan(seen[:, 0])]
        centre, sigma = (starts.mean(0), SIGHT_SIGMA / len(starts) ** 0.5) if len(starts) else (self.mean, START_SIGMA)
        self._points = centre + sigma * self._random.standard_normal((PARTICLES, 2))
        consistent = _likelihoods(self._scene, self._points, path, seen) > 0
        return np.asarray(consistent + 1e-9)


@numba.njit(cache=True)
def _likelihoods(scene: Scene, starts: Array, path: Array, seen: Array) -> Array:
    likelihoods = np.ones(len(starts))
    for move in range(len(path)):
        dark = np.isnan(seen[move, 0])
        for particle in range(len(starts)):
            x, y = starts[particle, 0] + path[move, 0], starts[particle, 1] + path[move, 1]
            if is_lit(scene, x) == dark:
                likelihoods[particle] = 0.0
            elif not dark:
                error = (x - seen[move, 0]) ** 2 + (y - seen[move, 1]) ** 2
                likelihoods[particle] *= np.exp(-error / (2 * SIGHT_SIGMA**2))
    return likelihoods
