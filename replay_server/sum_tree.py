"""A sum tree, which draws leaves in proportion to their weights (Schaul et al., 2016, appendix B.2.1)."""

import numba
import numpy as np

from protocol.transport.packing import Array

# Eight float64 children fill one cache line, and the tree is a third as deep as a binary one.
WIDTH = 8


class SumTree:
    """Each node holds the sum of its WIDTH children. All methods take a batch of leaves."""

    def __init__(self, leaves: int) -> None:
        sizes = [leaves]
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // WIDTH))
        # Levels lie end to end, leaves first, each padded to whole groups of children.
        bounds = np.cumsum([0, *(-(-size // WIDTH) * WIDTH for size in sizes)])
        self._levels = bounds[:-1]  # where each level starts in `_nodes`
        self._nodes = np.zeros(bounds[-1])

    @property
    def total(self) -> float:
        return float(self._nodes[self._levels[-1]])

    def get(self, leaves: Array) -> Array:
        return self._nodes.take(leaves)

    def set(self, leaves: Array, weights: Array) -> None:
        _set(self._nodes, self._levels, leaves, weights)

    def find(self, shares: Array) -> Array:
        """The leaves at which the running sum reaches these fractions of the total. None of them has weight zero."""
        return _find(self._nodes, self._levels, shares * self.total)


@numba.njit(cache=True)
def _set(nodes: Array, levels: Array, leaves: Array, weights: Array) -> None:
    """Write the leaves' weights, then recompute their ancestors one level at a time."""
    for position in range(len(leaves)):
        nodes[leaves[position]] = weights[position]
    changed = leaves.copy()
    for level in range(1, len(levels)):
        previous = -1
        for position in range(len(changed)):
            parent = changed[position] = changed[position] // WIDTH
            if parent != previous:
                # Summed afresh, not adjusted, so that rounding errors cannot build up.
                total = 0.0
                for child in range(WIDTH):
                    total += nodes[levels[level - 1] + parent * WIDTH + child]
                nodes[levels[level] + parent] = total
            previous = parent


@numba.njit(cache=True)
def _find(nodes: Array, levels: Array, targets: Array) -> Array:
    """Walk from the root to the leaf that holds each target sum. `targets` is overwritten.

    Each level takes two passes, so that the first overlaps its cache misses and the second is vectorized.
    """
    groups = nodes.reshape(-1, WIDTH)
    found = np.zeros(len(targets), np.int64)
    children = np.empty((WIDTH, len(targets)))
    for level in range(len(levels) - 2, -1, -1):
        first_group = levels[level] // WIDTH
        for position in range(len(targets)):
            group = np.uint64(first_group + found[position])  # unsigned, so it needs no check for a negative index
            for child in range(WIDTH):
                children[child, position] = groups[group, child]
        for position in range(len(targets)):
            target = targets[position]
            chosen = 0
            before = 0.0  # the sum of the children before the chosen one
            total = 0.0
            for child in range(WIDTH):
                reached = (children[child, position] > 0) & (total <= target)
                chosen = child if reached else chosen
                before = total if reached else before
                total += children[child, position]
            found[position] = found[position] * WIDTH + chosen
            targets[position] = target - before
    return found
