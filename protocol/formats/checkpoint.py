"""A checkpoint is one safetensors file, with its counters as JSON in the file's metadata.

Being one file, it is replaced by one atomic rename, so weights, optimizer state and counters always belong together.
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
from protocol.formats import migration
from protocol.formats.files import write_atomically
from protocol.messages import WeightsInfo

FORMAT = 2
# The K-th resume moves the checkpoints that it stops using into `checkpoints/before-resume-K/`.
SET_ASIDE = "before-resume-"
Tensors = dict[str, Tensor]


class Counters(msgspec.Struct, frozen=True):
    """How far the run had come when a checkpoint was saved."""

    weights: WeightsInfo  # when the networks in this file were made
    updates: int = 0  # the run's total. Above `weights.updates` if earlier weights reached `stop.score`
    env_steps: int = 0
    saves: int = 0  # checkpoints saved after step-0
    best_return: float | None = None  # the highest return of a training episode
    score: float | None = None  # the evaluation score of these networks, if they have one
    sampled: tuple[str, ...] | None = None  # the tasks that they play better by sampling. None: metrics.jsonl says


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file."""

    counters: Counters
    networks: Tensors
    state: Tensors = field(default_factory=dict)  # what only the learner needs: optimizers, target networks
    settings: str = ""  # the config that it was trained under, as TOML with its secrets masked
    format: int = FORMAT  # of `state`. `StoredRun.restorable` brings an older one up to date

    def write(self, *paths: Path) -> None:
        """Serialise once, and write atomically to each path."""
        tensors = on_host(prefixed("networks/", self.networks) | prefixed("state/", self.state))
        counters = msgspec.json.encode(self.counters).decode()
        assert self.format == FORMAT or not self.state
        metadata = {"repertory_format": str(FORMAT), "counters": counters, "settings": self.settings}
        metadata["crc32"] = _crc(counters + self.settings, tensors)
        data = safetensors.torch.save(tensors, metadata)
        for path in paths:
            write_atomically(path, data)

    @staticmethod
    def read(path: Path) -> "Checkpoint":
        """Read onto the CPU. Raises InputError for a file that is missing, damaged or of an unknown format."""
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            version = msgspec.json.decode(metadata.get("repertory_format", "null"))
            check_format(path, version, FORMAT)
            settings = metadata.get("settings", "")
            if metadata["crc32"] != _crc(metadata["counters"] + settings, tensors):
                raise InputError(f"{path}: the checkpoint is damaged: its checksum does not match")
            counters = msgspec.json.decode(metadata["counters"], type=Counters)
            if version == 1:
                tensors = migration.tensors_to_2(tensors)
        except (OSError, KeyError, SafetensorError, msgspec.DecodeError) as error:
            raise InputError(f"{path}: the checkpoint cannot be read: {error}") from None
        return Checkpoint(counters, under("networks/", tensors), under("state/", tensors), settings, version)


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors whose names start with `prefix`, with that prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def on_host(tensors: Mapping[str, Tensor]) -> Tensors:
    """Contiguous copies on the CPU, as safetensors refuses tensors that share memory or are channels-last."""
    layout = torch.contiguous_format
    return {name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in tensors.items()}


def load_into(module: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Load a whole state dict, or raise an InputError that names its `source`."""
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"{source} does not fit the network that the settings describe: {error}") from None


def _crc(text: str, tensors: Tensors) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
