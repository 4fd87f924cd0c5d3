"""A particle filter over the robot's position."""

import numba
import numpy as np

from actors.environments.builtin.light_dark.rules import SIGHT_SIGMA, START_SIGMA, Scene, is_lit
from protocol.transport.packing import Array

PARTICLES = 1024
# At or below this effective sample size, the filter has lost the robot and draws new particles.
FEWEST_EFFECTIVE = 4.0


class Belief:
    """Weighted particles, [PARTICLES, 2].

    Moves have no noise, so particles only shift and lose weight. They are replaced only when nearly all have lost it.
    """

    def __init__(self, scene: Scene, random: np.random.Generator) -> None:
        self._scene = scene
        self._random = random
        self._points = START_SIGMA * random.standard_normal((PARTICLES, 2)) + scene[:2]
        self._weights = np.full(PARTICLES, 1 / PARTICLES)

    @property
    def mean(self) -> Array:
        return np.asarray(self._weights @ self._points)

    @property
    def likely(self) -> Array:
        """The particles with more than 1% of the largest weight, for rendering."""
        return np.asarray(self._points[self._weights > self._weights.max() / 100])

    def draw(self, count: int) -> Array:
        """[count, 2]: particles drawn by weight, with systematic sampling."""
        shares = (np.arange(count) + self._random.random()) / count
        return np.asarray(self._points[np.minimum(self._weights.cumsum().searchsorted(shares), PARTICLES - 1)])

    def update(self, path: Array, seen: Array) -> None:
        """Condition on the positions `seen` along `path`, and move to its end. Both are [moves, 2]; NaN means dark."""
        weights = self._weights * _likelihoods(self._scene, self._points, path, seen)
        if weights.sum() ** 2 <= FEWEST_EFFECTIVE * (weights @ weights):
            weights = self._recover(path, seen)
        self._points += path[-1]
        self._weights = weights / weights.sum()

    def _recover(self, path: Array, seen: Array) -> Array:
        """Draw new particles for the path's start, and return their weights.

        They lie around the start that the sightings imply or, with no sighting, widely around the old mean.
        """
        starts = (seen - path)[~np.isnan(seen[:, 0])]
        if len(starts):
            centre, sigma = starts.mean(0), SIGHT_SIGMA / len(starts) ** 0.5
        else:
            centre, sigma = self.mean, START_SIGMA
        self._points = centre + sigma * self._random.standard_normal((PARTICLES, 2))
        consistent = _likelihoods(self._scene, self._points, path, seen) > 0
        return np.asarray(consistent + 1e-9)


@numba.njit(cache=True)
def _likelihoods(scene: Scene, starts: Array, path: Array, seen: Array) -> Array:
    """[particles]: the unnormalised likelihood of the sightings, had the path begun at each of `starts`."""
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
