"""A network's input, from a sampled batch, from a policy's `Situation` or from an exported graph's ports."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from protocol.interfaces.task import OneHots, Situation, Task


class Parts:
    """An observation of several tensors with the same leading axes, which are indexed and reshaped together.

    `tensors` has the names of `Task.frames`.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Parts":
        return Parts({name: function(tensor) for name, tensor in self.tensors.items()})

    def __getitem__(self, index: Any) -> "Parts":
        return self.map(lambda tensor: tensor[index])

    def __len__(self) -> int:
        return len(self.tensors["observation"])

    def flatten(self, start: int, end: int) -> "Parts":
        return self.map(lambda tensor: tensor.flatten(start, end))

    def unflatten(self, axis: int, sizes: Sequence[int]) -> "Parts":
        return self.map(lambda tensor: torch.unflatten(tensor, axis, sizes))


# [..., history, *frame]: one tensor, unless the task has further `parts`.
Input = Tensor | Parts


def tensors_of(observation: Input) -> dict[str, Tensor]:
    """An input's tensors, under the names of `Task.frames`."""
    return observation.tensors if isinstance(observation, Parts) else {"observation": observation}


def input_of(tensors: Mapping[str, Tensor]) -> Input:
    """The inverse of `tensors_of`."""
    return Parts(tensors) if len(tensors) > 1 else tensors["observation"]


def network_input(task: Task, source: Situation | Mapping[str, Tensor], device: torch.device | None = None) -> Input:
    """The observations in `source`, as a body takes them.

    `source` is a batch's data, a graph's inputs by name, or a `Situation`, whose arrays are copied to `device`.
    """
    if isinstance(source, Situation):
        return input_of({name: torch.from_numpy(array).to(device) for name, array in source.frames.items()})
    tensors = {name: source[name] for name in task.frames}
    # Only replay holds indices, which make the vector shorter. A graph is given one-hots.
    if task.indexed and tensors["observation"].shape[-1] != task.frame.shape[0]:
        tensors["observation"] = _expand(tensors["observation"], task.indexed)
    return input_of(tensors)


def legal_input(situation: Situation, device: torch.device) -> Tensor | None:
    """The situation's mask of legal actions on `device`, or None if it has none."""
    return None if situation.legal is None else torch.from_numpy(situation.legal).to(device)


def _expand(stored: Tensor, one_hots: OneHots) -> Tensor:
    """`OneHots.expand`, on the tensor's device."""
    starts, is_index = _on_device(one_hots, stored.device)
    values = torch.where(is_index, 1, stored if stored.is_floating_point() else stored.float())
    flat = values.new_zeros((*stored.shape[:-1], len(one_hots.category)))
    return flat.scatter_(-1, starts + torch.where(is_index, stored, 0).long(), values)


@lru_cache(maxsize=256)
def _on_device(one_hots: OneHots, device: torch.device) -> tuple[Tensor, Tensor]:
    """Kept, as a CUDA graph can hold no copy from the host."""
    with torch.inference_mode(False):
        return torch.from_numpy(one_hots.starts).to(device), torch.from_numpy(one_hots.is_index).to(device)
