"""A checkpoint is one safetensors file, with its counters as JSON in the file's metadata.

One file, so that a rename swaps weights, optimizer and counters together.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from protocol.errors import InputError, check_format
from protocol.formats.files import write_atomically
from protocol.messages import WeightsInfo

FORMAT = 1
# With a resume's number, the folder in `checkpoints/` for the files that this resume stopped using.
SET_ASIDE = "before-resume-"
Tensors = dict[str, Tensor]


class Counters(msgspec.Struct, frozen=True):
    weights: WeightsInfo  # of the networks in this file
    updates: int = 0  # of the run: more than the networks', where earlier ones earned `stop.score`
    env_steps: int = 0
    saves: int = 0
    best_return: float | None = None  # of a training episode
    score: float | None = None  # of an evaluation of these networks


@dataclass(frozen=True)
class Checkpoint:
    counters: Counters
    networks: Tensors
    state: Tensors = field(default_factory=dict)  # the learner's own: optimizers, target networks

    def write(self, *paths: Path) -> None:
        tensors = on_host(prefixed("networks/", self.networks) | prefixed("state/", self.state))
        counters = msgspec.json.encode(self.counters).decode()
        metadata = {"repertory_format": str(FORMAT), "counters": counters, "crc32": _crc(counters, tensors)}
        data = safetensors.torch.save(tensors, metadata)
        for path in paths:
            write_atomically(path, data)

    @staticmethod
    def read(path: Path) -> "Checkpoint":
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            check_format(path, msgspec.json.decode(metadata.get("repertory_format", "null")), FORMAT)
            if metadata["crc32"] != _crc(metadata["counters"], tensors):
                raise InputError(f"{path}: the checkpoint is damaged: its checksum does not match")
            counters = msgspec.json.decode(metadata["counters"], type=Counters)
        except (OSError, KeyError, SafetensorError, msgspec.DecodeError) as error:
            raise InputError(f"{path}: the checkpoint cannot be read: {error}") from None
        return Checkpoint(counters, under("networks/", tensors), under("state/", tensors))


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def on_host(tensors: Mapping[str, Tensor]) -> Tensors:
    """Plain copies, as safetensors takes neither shared memory nor channels-last."""
    layout = torch.contiguous_format
    return {name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in tensors.items()}


def load_into(module: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"{source} does not fit the network that the settings describe: {error}") from None


def _crc(counters: str, tensors: Tensors) -> str:
    crc = zlib.crc32(counters.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
