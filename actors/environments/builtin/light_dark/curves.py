"""Turns a macro-action's six parameters, the control points of a Bézier curve, into the robot's moves."""

import numba
import numpy as np

from actors.environments.builtin.light_dark.rules import MOVE
from protocol.transport.packing import Array

MOVES = 8
_T = np.linspace(0, 1, 65)
# The Bernstein weights of the three control points. The first point, the origin, adds nothing.
_WEIGHTS = np.stack([3 * (1 - _T) ** 2 * _T, 3 * (1 - _T) * _T**2, _T**3], axis=1)


def paths(params: Array) -> Array:
    """Convert cubic Bézier curves, [macros, 6], to the offset after each move, [macros, MOVES, 2].

    A curve is cut into pieces of equal length, and each move heads along one piece, so its scale does not matter.
    """
    return _walk(_WEIGHTS @ params.reshape(-1, 3, 2))


@numba.njit(cache=True)
def _walk(curves: Array) -> Array:
    """The same conversion, from curves that are sampled as [macros, points, 2]."""
    offsets, lengths = np.empty((len(curves), MOVES, 2)), np.zeros(curves.shape[1])
    for macro, curve in enumerate(curves):
        for point in range(1, len(curve)):
            across, up = curve[point, 0] - curve[point - 1, 0], curve[point, 1] - curve[point - 1, 1]
            lengths[point] = lengths[point - 1] + np.sqrt(across**2 + up**2) + 1e-12
        cuts = np.linspace(0, lengths[-1], MOVES + 1)
        headings = np.arctan2(
            np.diff(np.interp(cuts, lengths, curve[:, 1])), np.diff(np.interp(cuts, lengths, curve[:, 0]))
        )
        offsets[macro, :, 0] = MOVE * np.cumsum(np.cos(headings))
        offsets[macro, :, 1] = MOVE * np.cumsum(np.sin(headings))
    return offsets
