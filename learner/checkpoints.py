"""The learner's whole state, to and from the run's checkpoints."""

import shlex
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from protocol.algorithm import Job
from protocol.errors import InputError
from protocol.formats.checkpoint import Checkpoint, Counters, Tensors, load_into, prefixed, under
from protocol.formats.run_folder import RunFolder
from protocol.settings import LearnerSettings


class Checkpoints:
    def __init__(
        self, folder: RunFolder, settings: LearnerSettings, networks: nn.Module, jobs: Mapping[str, Job]
    ) -> None:
        self._folder, self._settings, self._networks = folder, settings, networks
        self._parts = {f"{name}/{part}/": owned for name, job in jobs.items() for part, owned in job.state.items()}

    def save(self, counters: Counters) -> None:
        state: Tensors = {}
        for prefix, part in self._parts.items():
            state |= prefixed(prefix, part.state_dict() if isinstance(part, nn.Module) else _moments(part))
        folder, paths = self._folder, [self._folder.checkpoint("latest")]
        if not counters.saves or (self._settings.keep and counters.saves % self._settings.keep_every == 0):
            paths.append(folder.checkpoint(counters.updates))
        folder.checkpoints.mkdir(exist_ok=True)
        Checkpoint(counters, self._networks.state_dict(), state).write(*paths)
        kept = [step for step in folder.kept_steps() if step]
        for step in kept[: max(0, len(kept) - self._settings.keep)]:
            folder.checkpoint(step).unlink()

    def restore(self, checkpoint: Checkpoint) -> None:
        source = self._folder.checkpoint("latest")
        load_into(self._networks, checkpoint.networks, source)
        for prefix, part in self._parts.items():
            tensors = under(prefix, checkpoint.state)
            if isinstance(part, nn.Module):
                load_into(part, tensors, f"{source}: {prefix}")
            else:
                _load_moments(part, tensors, f"{source}: {prefix}")
        if unused := [name for name in checkpoint.state if not name.startswith(tuple(self._parts))]:
            raise InputError(f"{source}: holds {unused[0]}, for which these settings have no place")
        if checkpoint.counters.updates and self._parts and not checkpoint.state:
            raise InputError(f"{source}: holds weights only, and no optimizer state")


def read_latest(folder: RunFolder) -> Checkpoint | None:
    """None only for a run that has never saved."""
    path = folder.checkpoint("latest")
    saved_before = folder.kept_steps() or folder.checkpoint("best").exists()
    if not (path.exists() or saved_before):
        return None
    try:
        return Checkpoint.read(path)
    except InputError as error:
        raise InputError(f"{error}. {_ways_on(folder)}") from None


def _ways_on(folder: RunFolder) -> str:
    """What can be done without `latest`, from the checkpoints that can still be read."""
    steps = [step for step in folder.kept_steps() if _readable(folder.checkpoint(step))]
    best, ways = folder.checkpoint("best"), []
    if steps:
        ways.append(
            f"The run has kept {', '.join(f'step-{step}' for step in steps)}. Continue from the newest with "
            f"`repertory resume {shlex.quote(str(folder.path))} --checkpoint {steps[-1]}`"
        )
    if _readable(best):
        ways.append(f"A new run can start from the best weights, with --init-from {shlex.quote(str(best))}")
    return ". ".join(ways) or "No other checkpoint can be read. Restore checkpoints/ from a copy"


def _readable(path: Path) -> bool:
    try:
        Checkpoint.read(path)
    except InputError:
        return False
    return True


def settings_buffers(networks: nn.Module) -> Tensors:
    """The buffers that settings fix and nothing learns, such as a value range. Modules list them in `from_settings`."""
    state = networks.state_dict()
    names = [
        f"{path}.{own}" for path, module in networks.named_modules() for own in getattr(module, "from_settings", ())
    ]
    return {name: state[name] for name in names if name in state}


def holds(saved: Tensors, name: str, buffer: Tensor) -> bool:
    """Whether `saved` has this buffer, but for rounding: another processor may compute it a little differently."""
    rounding = 1e-6 * float(buffer.abs().max())
    return name in saved and saved[name].shape == buffer.shape and buffer.allclose(saved[name], atol=rounding)


def warm_start(networks: nn.Module, source: Path) -> tuple[list[str], list[str]]:
    """Copy the layers whose names and shapes match. Returns those taken, and those left fresh."""
    theirs, fixed = Checkpoint.read(source).networks, settings_buffers(networks)
    ours = {name: tensor for name, tensor in networks.state_dict().items() if name not in fixed}
    layer = {name: name.rpartition(".")[0] for name in ours}
    fresh = {layer[name] for name in ours if name not in theirs or theirs[name].shape != ours[name].shape}
    taken = {name: theirs[name] for name in ours if layer[name] not in fresh}
    if not taken:
        raise InputError(f"{source}: none of its layers fits this run's networks")
    networks.load_state_dict(taken, strict=False)
    fresh |= {name for name, buffer in fixed.items() if not holds(theirs, name, buffer)}
    return list(dict.fromkeys(layer[name] for name in taken)), sorted(fresh)


def _moments(optimizer: Optimizer) -> Tensors:
    """Its state only: its options come from the settings, which a resume may change."""
    state = optimizer.state_dict()["state"]
    return {f"{index}/{name}": value for index, values in state.items() for name, value in values.items()}


def _load_moments(optimizer: Optimizer, tensors: Mapping[str, Tensor], source: str) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state: dict[int, Tensors] = {}
    for key, tensor in tensors.items():
        index, name = key.split("/")
        if int(index) >= len(parameters):
            raise InputError(f"{source} holds the moments of more parameters than these settings give that optimizer")
        parameter = parameters[int(index)]
        # A fused optimizer pairs a moment with its parameter by position in memory.
        same_layout = torch.empty_like(parameter).copy_(tensor) if tensor.shape == parameter.shape else tensor
        state.setdefault(int(index), {})[name] = same_layout
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
