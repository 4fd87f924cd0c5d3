"""Data augmentation for board games: each position is learned under a random rotation or reflection."""

from collections.abc import Mapping

import torch
from torch import Tensor

from protocol.interfaces.game import Symmetries


class RandomSymmetry:
    """Applies one random symmetry to each item of a batch: to its boards, masks, policies and actions.

    A field may hold a window of rows, which all get the same symmetry. Without symmetries, nothing changes.
    """

    def __init__(self, symmetries: Symmetries | None, device: torch.device) -> None:
        # Each is [symmetries, size]: the order of the observation's features, that of the actions, and its inverse.
        self._permutations: list[Tensor] = []
        if symmetries:
            permutations = (symmetries.features, symmetries.actions, symmetries.actions.argsort(1))
            self._permutations = [torch.from_numpy(permutation).to(device) for permutation in permutations]

    def __call__(self, data: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if not self._permutations:
            return data
        frames = data["observation"]
        chosen = torch.randint(len(self._permutations[0]), (len(frames),), device=frames.device)
        feature_order, action_order, new_action = (table.index_select(0, chosen) for table in self._permutations)
        orders = {"observation": feature_order, "final": feature_order, "legal": action_order, "policy": action_order}
        transformed = {name: _permuted(data[name], orders[name]) if name in orders else data[name] for name in data}
        if "action" in data:
            transformed["action"] = new_action.gather(1, data["action"].long())
        return transformed


def _permuted(values: Tensor, order: Tensor) -> Tensor:
    """Reorder each row of `values`, [batch, ...], by its item's `order`, [batch, size of a flattened row]."""
    rows = values.reshape(len(order), -1, order.shape[1])
    return rows.gather(2, order[:, None].expand_as(rows)).view_as(values)
