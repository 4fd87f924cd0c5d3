"""Which settings may change when a run's replay or weights are used again. A change takes effect, or is refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from learner.checkpoints import holds, settings_buffers, warm_start
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.formats.checkpoint import Tensors
from protocol.formats.run_folder import RunFolder
from protocol.settings import Settings
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings

# What stored replay and checkpoints were made for.
FIXED_BY_REPLAY = ("env.id", "env.history", "env.channels", "algorithm.name")
# Scores from before a change of one of these cannot be compared with those after it.
SCORED_BY = (
    "env.kwargs",
    "env.task_kwargs",
    "env.max_moves",
    "evaluation.epsilon",
    "evaluation.max_steps",
    "evaluation.opening_moves",
)


def rebuild(folder: RunFolder, changes: Mapping[str, Any]) -> tuple[Experiment, Experiment]:
    """A run's experiment as it is and with changed settings, as long as its stored replay still suits them."""
    old = build_experiment(read_settings(folder.config))
    settings = read_settings(folder.config, changes)
    new = build_experiment(settings, like=old)
    changed = changed_settings(old.run, new.run)
    advice = f"Start a new run with --init-from {folder.path}"
    for key in FIXED_BY_REPLAY:
        if key in changed:
            raise InputError(f"{key} cannot change on resume or fit. {advice}")
    if problem := _misfit(old, new):
        raise InputError(f"with the change of {', '.join(changed)}, {problem}. {advice}")
    return old, new


def _misfit(old: Experiment, new: Experiment) -> str:
    """Why the replay of `old` does not suit `new`, or nothing."""
    stored, needed = old.tables(), new.tables()
    if stored.keys() != needed.keys():
        return "these settings need other tables than replay holds"
    if any(spec.fields != needed[name].fields for name, spec in stored.items()):
        return "these settings give rows of another shape than replay holds"
    for task, algorithm in new.algorithms.items():
        held, read = old.algorithm(task).cut, algorithm.cut
        if read.unroll and read != held:
            return f"replay holds unrolls of {held.length} steps, not {read.length}"
        if read.after > held.after:
            return f"these settings read {read.after} steps ahead, and replay holds {held.after}"
    return ""


def changed_settings(old: Settings, new: Settings) -> list[str]:
    """The dotted keys that both have, with different values."""
    before, after = _dotted(old), _dotted(new)
    return [key for key, value in after.items() if before.get(key, value) != value]


def _dotted(settings: Settings) -> dict[str, Any]:
    values: dict[str, Any] = {}
    # Through JSON, so that a list from a file equals the tuple that it becomes.
    for name, section in msgspec.json.decode(msgspec.json.encode(settings)).items():
        if isinstance(section, dict):
            values |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            values[name] = section
    return values


def rescoring(old: Settings, new: Experiment) -> list[str]:
    """The changed settings that give scores another meaning."""
    keys = {*SCORED_BY, *(f"algorithm.{name}" for algorithm in new.algorithms.values() for name in algorithm.scored_by)}
    return [key for key in changed_settings(old, new.run) if key in keys]


def overwritten(old: Settings, new: Experiment, saved: Tensors) -> dict[str, list[str]]:
    """The changed settings that loading `saved` would undo, each with the tensors whose first values it sets."""
    found = {}
    for key in changed_settings(old, new.run):
        section, _, name = key.partition(".")
        if section != "algorithm":
            continue
        try:
            reverted = replace(new.run, algorithm=new.run.algorithm | {name: old.algorithm[name]})
            tensors = _other_first_values(new, build_experiment(reverted, like=new))
        except InputError:  # the old value does not go with the other new ones
            continue
        if not tensors:
            continue
        # A run may hold another value range than its config names. Naming the range that it holds undoes nothing.
        fixed = {name: buffer for name, buffer in settings_buffers(new.networks()).items() if name in tensors}
        if not (fixed and all(holds(saved, name, buffer) for name, buffer in fixed.items())):
            found[key] = tensors
    return found


def _other_first_values(one: Experiment, other: Experiment) -> list[str]:
    """Of networks with the same shapes, the tensors that start differently although the seed is the same."""
    ours, theirs = _first_values(one), _first_values(other)
    if shapes(ours) != shapes(theirs):
        return []
    different = [name for name in ours if not ours[name].equal(theirs[name])]
    again = _first_values(one) if different else {}  # a user's network may draw from a generator of its own
    return [name for name in different if ours[name].equal(again[name])]


def _first_values(experiment: Experiment) -> Tensors:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return experiment.networks().state_dict()


def shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def check_warm_start(experiment: Experiment) -> None:
    """Refuse `learner.init_from` if nothing in it fits, or if its layers would undo a setting."""
    source, networks = Path(experiment.run.learner.init_from), experiment.networks()
    taken, _ = warm_start(networks, source)
    try:
        theirs = read_settings(RunFolder(source.parent.parent).config)
    except InputError:  # a checkpoint outside its run says nothing of its settings
        return
    if theirs.algorithm.get("name") != experiment.run.algorithm["name"]:
        return
    for key, tensors in overwritten(theirs, experiment, networks.state_dict()).items():
        if all(name.rpartition(".")[0] in taken for name in tensors):
            raise InputError(
                f"{key} only sets the first values of {tensors[0]}, which --init-from replaces. "
                f"Keep it at {theirs.algorithm[key.partition('.')[2]]}, as in the run that you start from"
            )
