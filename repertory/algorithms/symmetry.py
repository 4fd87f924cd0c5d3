"""Learning each position of a board game under a random one of its symmetries."""

from collections.abc import Mapping

import torch
from torch import Tensor

from protocol.game import Symmetries


class Reflect:
    """Moves `observation`, `legal`, `policy` and `action`, each of which may hold a window of rows."""

    def __init__(self, symmetries: Symmetries | None, device: torch.device) -> None:
        self._tables: dict[str, Tensor] = {}
        if symmetries:
            tables = {"features": symmetries.features, "actions": symmetries.actions}
            tables["renamed"] = symmetries.actions.argsort(1)
            self._tables = {name: torch.from_numpy(table).to(device) for name, table in tables.items()}

    def __call__(self, data: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if not self._tables:
            return data
        frames = data["observation"]
        drawn = torch.randint(len(self._tables["actions"]), (len(frames),), device=frames.device)
        features, actions, renamed = (table.index_select(0, drawn) for table in self._tables.values())
        moved = {name: _permuted(data[name], actions) for name in ("legal", "policy") if name in data}
        if "action" in data:
            moved["action"] = renamed.gather(1, data["action"].long())
        return {**data, **moved, "observation": _permuted(frames, features)}


def _permuted(values: Tensor, order: Tensor) -> Tensor:
    rows = values.reshape(len(order), -1, order.shape[1])
    return rows.gather(2, order[:, None].expand_as(rows)).view_as(values)
