"""The steps from each released format to the next. No other module knows what an old run looks like.

Every step is pure, and a reader applies it as it reads. Each file says its own format, so a run whose files were only
partly written back still opens. `repertory/_launch/stored_run.py` supplies what a step needs of the run's code.
"""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from protocol.finite import not_finite
from protocol.transport.packing import Array, Column

if TYPE_CHECKING:  # reading a config imports no torch
    from torch import Tensor

Tree = dict[str, Any]

# The settings that were removed, each with what happens instead. A stored config loses them, and any other is refused.
REMOVED_SETTINGS = {
    "algorithm.actor_priorities": "with `prioritized`, actors always compute the first priorities",
    "algorithm.queue_batches": "the queue holds 2 batches",
    "actors.reload_every": "actors look for new weights every 1, 4 or 25 steps, as the game and its tables need",
    "env.compiled_rules": "Othello and Go are always played by compiled rules. "
    "For OpenSpiel's own planes, set env.kwargs.openspiel_planes = true",
    "learner.prefetch": "the learner asks ahead for 6 batches, for 2 from a queue, and for 1 under a max_lag",
}

# Since format 1.
_ADDED_TO_ALGORITHMS = {"held_noise", "hindsight", "imitation", "novelty", "policy_delay", "policy_rate"}
_GO_OR_OTHELLO = re.compile(r"openspiel:\s*(go|othello)\s*(\(|$)")
_OBSERVATION_MOMENTS = re.compile(r"(.*\bmoments\.\d+|.*\bnormalizer\.(?:context|particles))\.count")
_REWARD_MOMENTS = re.compile(r"(.*\bmoments)\.count")


def config_to_2(tree: Tree) -> Tree:
    """Give each setting that a config of format 1 leaves out the value that it had then, and drop those removed."""
    if "preset" in tree:  # a file that a person wrote, and not a stored config
        return tree | {"format": 2}
    frozen = tomllib.loads(Path(__file__).with_name("format_1.toml").read_text(encoding="utf-8"))
    algorithms = frozen.pop("algorithms")
    name = tree["algorithm"].get("name", "dqn") if isinstance(tree.get("algorithm"), dict) else "dqn"
    frozen["algorithm"] = {"name": name} | algorithms.get(str(name), {})
    if str(name) not in algorithms:  # a user's class has a built-in one's settings if it inherits them
        for settings in algorithms.values():
            if settings.keys() - _ADDED_TO_ALGORITHMS <= tree["algorithm"].keys():
                frozen["algorithm"] |= settings
    filled = _filled(tree, frozen)
    if isinstance(filled["env"], dict):
        filled["env"] = _with_planes(filled["env"])
    for key in REMOVED_SETTINGS:
        section, setting = key.split(".")
        # Going by the frozen table spares a user's own algorithm, which may declare a setting of the same name.
        if setting in frozen[section] and isinstance(filled[section], dict):
            filled[section] = {name: value for name, value in filled[section].items() if name != setting}
    return filled | {"format": 2}


def _with_planes(env: Tree) -> Tree:
    """Without `compiled_rules`, a run of Go or Othello saw OpenSpiel's own planes."""
    ids = env["id"] if isinstance(env["id"], list) else [env["id"]]
    has_two_forms = any(_GO_OR_OTHELLO.match(str(name)) for name in ids)
    if has_two_forms and not env["compiled_rules"] and isinstance(env["kwargs"], dict):
        return env | {"kwargs": env["kwargs"] | {"openspiel_planes": True}}
    return env


def _filled(given: Tree, frozen: Tree) -> Tree:
    tables = [key for key, value in given.items() if isinstance(value, dict) and isinstance(frozen.get(key), dict)]
    return frozen | given | {key: _filled(given[key], frozen[key]) for key in tables}


def spaces_to_2(tree: Tree) -> Tree:
    """spaces.json of format 1 marked a run that began without that file, which implied how it read its spaces."""
    tasks = {}
    for name, spaces in tree["tasks"].items():
        reading = dict(spaces["reading"])
        parts = reading.pop("parts", False)
        reading |= {"flat": not parts, "indexed": parts}
        if reading.pop("unrecorded", False):
            reading |= first_reading(masks_at_reset=reading["masks"] == "info")
        tasks[name] = spaces | {"reading": reading}
    return {"format": 2, "tasks": tasks}


def first_reading(masks_at_reset: bool) -> Tree:
    """The `Reading` of a run that has no spaces.json, given whether its environment's `reset` gives a mask."""
    masks = "info" if masks_at_reset else "none"
    return {"flat": True, "heads": False, "masks": masks, "ignores_masks": not masks_at_reset, "literal_bounds": True}


def tensors_to_2(tensors: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Record in a checkpoint's normalisers and value heads the clip and the floors that format 1 had in its code.

    PPO's networks also get empty counts for what a run now adapts.
    """
    result = dict(tensors)
    for name, tensor in tensors.items():
        if found := _OBSERVATION_MOMENTS.fullmatch(name) or _REWARD_MOMENTS.fullmatch(name):
            layer = found[1]
            mean, variance = tensors[f"{layer}.mean"], tensors[f"{layer}.variance"]
            buffers = {"count": tensor.double().repeat(len(mean)), "mean": mean.double(), "variance": variance.double()}
            if found.re is _OBSERVATION_MOMENTS:
                buffers |= {
                    "extremes": mean.double().repeat(2, 2, 1),
                    "extreme_counts": mean.double().new_zeros(2, 2, len(mean)),
                    "center": mean.clone(),
                    "scale": (variance + 1e-8 + (1e-6 * mean).square()).sqrt(),
                    "linear_range": mean.new_tensor(10.0),
                    "limit": mean.new_tensor(10.0),
                    "min_variance": mean.new_tensor(1e-8),
                }
            result |= {f"{layer}.{key}": buffer for key, buffer in buffers.items()}
        elif name.endswith("value.total_weight"):
            head = name.removesuffix(".total_weight")
            result[f"{head}.variance"] = tensors[f"{head}.variance"].double() + 1e-8
            result[f"{head}.advantage_variance"] = tensor.double().new_zeros(())
            network = head.removesuffix("value")
            result[f"{network}horizon.steps"] = tensor.float().new_tensor(100)
            result |= {f"{network}horizon.{count}": tensor.float().new_zeros(()) for count in ("shortest", "misled")}
            result[f"{network}horizon.sums"] = tensor.double().new_zeros(6)
            result |= {f"{network}novelty.{count}": tensor.float().new_zeros(()) for count in ("rewarded", "waited")}
    return result


def rows_to_2(arrays: Mapping[str, Column]) -> dict[str, tuple[Array, int]]:
    """The journal's columns that hold NaN or infinity, with those values set to 0, each with their count.

    The items are not removed, because that would change the ids of later ones.
    """
    return {
        name: (np.nan_to_num(values, nan=0, posinf=0, neginf=0), int(np.count_nonzero(~np.isfinite(values))))
        for name, values in not_finite(arrays).items()
    }


def job_state_to_2(
    state: Mapping[str, "Tensor"],
    parameter_names: Mapping[str, Sequence[str]],
    jobs: Sequence[str],
    updates: int,
    seconds: float,
    scalar: Callable[[float], "Tensor"],
) -> dict[str, "Tensor"]:
    """Key optimizer state by parameter name, and add the counters that a checkpoint of format 1 may lack.

    `parameter_names` has each optimizer's parameters in order, under the prefix of its tensors. `updates` and
    `seconds` are the run's totals, and `scalar` makes a tensor.
    """
    result = {}
    for key, tensor in state.items():
        prefix, index, moment = _split_moment(key)
        names = parameter_names.get(prefix, ())
        result[f"{prefix}{names[index]}/{moment}" if 0 <= index < len(names) else key] = tensor
    if not (updates and state):
        return result
    for job in jobs:
        steps = [int(tensor) for key, tensor in state.items() if key.startswith(f"{job}/") and key.endswith("/step")]
        guess = updates if len(jobs) == 1 else min(updates, max(steps, default=0))
        result.setdefault(f"steps of {job}", scalar(guess))
    result.setdefault("trained seconds", scalar(seconds))
    return result


def _split_moment(key: str) -> tuple[str, int, str]:
    """`PREFIX/INDEX/MOMENT` in its parts. The index is -1 for any other key."""
    found = re.fullmatch(r"(.*/)(\d+)/(\w+)", key)
    return (found[1], int(found[2]), found[3]) if found else (key, -1, "")
