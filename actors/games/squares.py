"""The eight symmetries of a square board whose moves are its cells, row by row, and then a pass."""

import numpy as np

from protocol.game import Symmetries


def square_symmetries(size: int, planes: int) -> Symmetries:
    """The rotations and reflections of observations that are [size, size, planes]. The first is the identity."""
    cells = np.arange(size * size).reshape(size, size)
    turned = [np.rot90(cells, turns) for turns in range(4)]
    images = np.reshape(turned + [np.fliplr(image) for image in turned], (8, -1))
    features = (images[..., None] * planes + np.arange(planes)).reshape(8, -1)
    return Symmetries(features, np.column_stack([images, np.full(8, cells.size)]))
