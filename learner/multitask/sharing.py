"""One set of layers under several tasks' networks."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


class SharedNetworks(nn.ModuleDict):
    """Each task's networks, in which layers of the same name, kind and shapes are one and the same.

    So a task keeps its own only where its spaces give a layer other shapes. The state dict has each layer once.
    """

    def __init__(self, tasks: Mapping[str, nn.ModuleDict]) -> None:
        super().__init__(tasks)
        self._aliases: dict[str, str] = {}
        first: dict[object, tuple[str, nn.Module]] = {}
        for task, networks in tasks.items():
            for name, layer in list(networks.named_modules()):
                if any(layer.children()) or not (tensors := layer.state_dict()):
                    continue
                likeness = (name, type(layer), *(tensor.shape for tensor in tensors.values()))
                owner, shared = first.setdefault(likeness, (task, layer))
                if owner != task:
                    networks.set_submodule(name, shared)
                    self._aliases |= {f"{task}.{name}.{key}": f"{owner}.{name}.{key}" for key in tensors}

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        return {name: tensor for name, tensor in super().state_dict().items() if name not in self._aliases}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        aliases = {alias: state_dict[name] for alias, name in self._aliases.items() if name in state_dict}
        return super().load_state_dict({**state_dict, **aliases}, strict, assign)
