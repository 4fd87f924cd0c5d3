"""Saving and restoring the learner's state, and starting new networks from the weights of another run."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learner.group import Collectives, broadcast_bytes
from learner.job_modules import job_modules, parameter_names
from learner.update import TrainingContext
from protocol.errors import InputError
from protocol.formats.checkpoint import Checkpoint, Counters, Tensors, load_into, on_host, prefixed, under
from protocol.formats.run_folder import RunFolder, config_text
from protocol.interfaces.job import Job
from protocol.settings import Settings

# Counters among a checkpoint's `state` tensors. Each is left out while it is 0.
JOB_STEPS = "steps of "
TRAINED_SECONDS = "trained seconds"


class Checkpoints:
    """Saves and restores the networks, and the optimizers and modules that the jobs own.

    With a `context`, it also saves and restores each job's step count, and the time that schedules have run.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        networks: nn.Module,
        jobs: Mapping[str, Job],
        context: TrainingContext | None = None,
    ) -> None:
        self._jobs = jobs
        self._context = context
        self._folder = folder
        self._settings = settings.learner
        self._config = config_text(settings, masked=True)
        self._networks = networks
        self._parameter_names = parameter_names(networks, jobs)
        # Each optimizer and module of a job, under the prefix of its tensors in a checkpoint.
        self._parts: dict[str, nn.Module | Optimizer] = {}
        for job_name, job in jobs.items():
            for part_name, part in job.state.items():
                self._parts[f"{job_name}/{part_name}/"] = part

    def job_state(self) -> Tensors:
        """The tensors of the jobs' modules and optimizers, and the jobs' step counts."""
        state: Tensors = {}
        for prefix, part in self._parts.items():
            if isinstance(part, nn.Module):
                state |= prefixed(prefix, part.state_dict())
            else:
                state |= prefixed(prefix, _optimizer_state(part, self._parameter_names[prefix]))
        if self._context and self._context.updates:
            for name in self._jobs:
                state[JOB_STEPS + name] = torch.tensor(self._context.job_steps[name])
        return state

    def save(self, counters: Counters) -> None:
        """Write `latest`. The first save and every `keep_every`-th are also kept, as `step-N` after N updates."""
        folder = self._folder
        settings = self._settings
        state = self.job_state()
        if self._context and self._context.trained_seconds:
            state[TRAINED_SECONDS] = torch.tensor(self._context.trained_seconds, dtype=torch.float64)
        paths = [folder.checkpoint("latest")]
        if counters.saves == 0 or (settings.keep and counters.saves % settings.keep_every == 0):
            paths.append(folder.checkpoint(counters.updates))
        folder.checkpoints.mkdir(exist_ok=True)
        Checkpoint(counters, self._networks.state_dict(), state, self._config).write(*paths)

        trained = [update for update in folder.kept_steps() if update > 0]  # step-0 always stays
        surplus = max(0, len(trained) - settings.keep)
        for update in trained[:surplus]:
            folder.checkpoint(update).unlink()

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load all of the checkpoint. Raises InputError if it does not fit these networks and jobs."""
        source = self._folder.checkpoint("latest")
        load_into(self._networks, checkpoint.networks, source)
        for prefix, part in self._parts.items():
            tensors = under(prefix, checkpoint.state)
            if isinstance(part, nn.Module):
                load_into(part, tensors, f"{source}: {prefix}")
            else:
                _load_optimizer_state(part, self._parameter_names[prefix], tensors, f"{source}: {prefix}")
        known = (*self._parts, JOB_STEPS, TRAINED_SECONDS)
        if unused := [name for name in checkpoint.state if not name.startswith(known)]:
            raise InputError(f"{source}: holds {unused[0]}, for which these settings have no place")
        if checkpoint.counters.updates and self._parts and not checkpoint.state:
            raise InputError(f"{source}: holds weights only, and no optimizer state")
        if context := self._context:
            for name in self._jobs:
                context.job_steps[name] = int(checkpoint.state.get(JOB_STEPS + name, 0))
            context.trained_seconds = float(checkpoint.state.get(TRAINED_SECONDS, 0))


def read_latest(folder: RunFolder) -> Checkpoint | None:
    """Read `latest`, or return None if the run has never saved. A lost `latest` is an error, never a fresh start."""
    path = folder.checkpoint("latest")
    saved_before = folder.kept_steps() or folder.checkpoint("best").exists()
    if not (path.exists() or saved_before):
        return None
    try:
        return Checkpoint.read(path)
    except InputError as error:
        raise InputError(f"{error}. {_recovery_advice(folder)}") from None


def broadcast_checkpoint(group: Collectives, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """Return the `checkpoint` of rank 0 on every rank. The others give None, and so need no run folder."""
    counters = broadcast_bytes(group, msgspec.json.encode(checkpoint.counters) if checkpoint else b"")
    if not counters:
        return None
    if checkpoint:
        tensors = prefixed("networks/", checkpoint.networks) | prefixed("state/", checkpoint.state)
        broadcast_bytes(group, safetensors.torch.save(on_host(tensors)))
        return checkpoint
    tensors = safetensors.torch.load(broadcast_bytes(group, b""))
    return Checkpoint(
        msgspec.json.decode(counters, type=Counters), under("networks/", tensors), under("state/", tensors)
    )


def _recovery_advice(folder: RunFolder) -> str:
    """Tell the user how to go on without `latest`, from the checkpoints that can still be read."""
    advice = []
    if kept := [update for update in folder.kept_steps() if _readable(folder.checkpoint(update))]:
        advice.append(
            f"The run has kept {', '.join(f'step-{update}' for update in kept)}. Continue from the newest with "
            f"`repertory resume {shlex.quote(str(folder.path))} --checkpoint {kept[-1]}`"
        )
    best = folder.checkpoint("best")
    if _readable(best):
        advice.append(f"A new run can start from the best weights, with --init-from {shlex.quote(str(best))}")
    return ". ".join(advice) or "No other checkpoint can be read. Restore checkpoints/ from a copy"


def _readable(path: Path) -> bool:
    try:
        Checkpoint.read(path)
    except InputError:
        return False
    return True


def settings_buffers(networks: nn.Module) -> Tensors:
    """Return the buffers that are computed from settings and never learned, such as a categorical value support.

    A module lists the names of such buffers in its attribute `from_settings`.
    """
    state = networks.state_dict()
    buffers = {}
    for path, module in networks.named_modules():
        for buffer_name in getattr(module, "from_settings", ()):
            name = f"{path}.{buffer_name}"
            if name in state:
                buffers[name] = state[name]
    return buffers


def holds(saved: Tensors, name: str, buffer: Tensor) -> bool:
    """Whether `saved[name]` equals `buffer`, up to the rounding by which two processors may differ."""
    buffer = buffer.cpu()
    rounding = 1e-6 * float(buffer.abs().max())
    return name in saved and saved[name].shape == buffer.shape and buffer.allclose(saved[name], atol=rounding)


def copy_matching(networks: nn.Module, saved: Tensors, part_of: Mapping[str, str]) -> list[str]:
    """Copy saved weights into `networks`, in parts that are copied whole or not at all. Returns the parts copied.

    `part_of` maps the name of each tensor to its part, such as its layer or its network. A part is copied if both
    sides have all its tensors, with equal shapes.
    """
    ours = networks.state_dict()
    mismatched = set()
    for name, part in part_of.items():
        if name not in ours or name not in saved or ours[name].shape != saved[name].shape:
            mismatched.add(part)
    copied = {name: part for name, part in part_of.items() if part not in mismatched}
    networks.load_state_dict({name: saved[name] for name in copied}, strict=False)
    return list(dict.fromkeys(copied.values()))


def warm_start(networks: nn.Module, source: Path) -> tuple[list[str], list[str]]:
    """Copy the layers of the checkpoint `source` whose names and shapes match. Buffers that settings fix are kept.

    Returns the layers copied, and what is left fresh: the other layers, and any such buffer that differs in `source`.
    """
    copied, fresh = _copy_layers(networks, Checkpoint.read(source).networks)
    if not copied:
        raise InputError(f"{source}: none of its layers fits this run's networks")
    return copied, fresh


def warm_start_jobs(jobs: Mapping[str, Job], state: Tensors) -> tuple[list[str], list[str]]:
    """Like `warm_start`, for the jobs' own modules, from a checkpoint's `state`. Optimizers start fresh.

    So does a module whose attribute `starts_fresh` is true.
    """
    copied: list[str] = []
    fresh: list[str] = []
    for name, module in job_modules(jobs).items():
        if not getattr(module, "starts_fresh", False):
            # The wrapper gives a layer's name to the tensors at the module's top level.
            saved = prefixed("module.", under(f"{name}/", state))
            module_copied, module_fresh = _copy_layers(nn.ModuleDict({"module": module}), saved)
            copied += [name + layer.removeprefix("module") for layer in module_copied]
            fresh += [name + layer.removeprefix("module") for layer in module_fresh]
    return copied, fresh


def _copy_layers(networks: nn.Module, saved: Tensors) -> tuple[list[str], list[str]]:
    fixed = settings_buffers(networks)
    layer_of = {name: name.rpartition(".")[0] for name in networks.state_dict() if name not in fixed}
    copied = copy_matching(networks, saved, layer_of)
    fresh = set(layer_of.values()) - set(copied)
    fresh |= {name for name, buffer in fixed.items() if not holds(saved, name, buffer)}
    return copied, sorted(fresh)


def _optimizer_state(optimizer: Optimizer, names: Sequence[str]) -> Tensors:
    """The optimizer's tensors, as `PARAMETER/NAME`. Hyperparameters are left out: a resume may change them."""
    state = optimizer.state_dict()["state"]
    return {f"{names[index]}/{name}": value for index, values in state.items() for name, value in values.items()}


def _load_optimizer_state(
    optimizer: Optimizer, names: Sequence[str], tensors: Mapping[str, Tensor], source: str
) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    index_of = {name: index for index, name in enumerate(names)}
    state: dict[int, Tensors] = {}
    for key, tensor in tensors.items():
        parameter_name, _, name = key.rpartition("/")
        if parameter_name not in index_of:
            raise InputError(f"{source} holds moments of {parameter_name}, which these settings do not give it")
        index = index_of[parameter_name]
        parameter = parameters[index]
        if tensor.shape == parameter.shape:
            # A fused optimizer pairs a moment with its parameter by position in memory, so both need one layout.
            tensor = torch.empty_like(parameter).copy_(tensor)
        state.setdefault(index, {})[name] = tensor
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
