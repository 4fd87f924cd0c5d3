"""Says in a few lines what a launch understood: each task's observation, actions and masks, and what ends the run."""

import math

from actors.environments.masks import SOURCE_NAMES
from actors.environments.spaces.actions import Actions, Choices
from actors.environments.spaces.observations import Observations
from actors.environments.spaces.records import summary_of
from actors.environments.trial import adapters
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.interfaces.task import Part
from protocol.settings import Section, Settings
from repertory.networks.bodies import is_user_body

MAX_LISTED = 12  # parts or heads in one line


def summary(experiment: Experiment) -> list[str]:
    lines = []
    for algorithm in experiment.algorithms.values():
        for name, own in algorithm.members.items():
            if own.task.agents:
                lines.append(f"The policy `{name}` plays {_listed(list(own.task.agents))}")
            lines += _task_lines(own)
    return [*lines, _limits(experiment.run)]


def _task_lines(algorithm: Algorithm[Section]) -> list[str]:
    task = algorithm.task
    count = f"{task.actions} continuous actions" if task.continuous else f"{task.actions} actions"
    frame = task.frames[next(iter(task.parts)) if task.blank else "observation"]
    lines = [f"{task.name}: observations of {frame.dtype} {list(frame.shape)}, {count}"]
    if task.spaces is None:
        return lines
    observations, actions = adapters(algorithm.run.env, task.spaces)
    lines += _observation_lines(observations, str(algorithm.run.algorithm.get("body", "")))
    if state := task.spaces.state:
        lines.append(f"  The critic also sees {'state()' if state.source == 'method' else 'what all agents see'}")
    lines.append(f"  Action heads: {_heads(actions)}")
    if actions.mask_size and not task.has_states:
        lines.append(f"  Action masks: {SOURCE_NAMES.get(task.spaces.reading.masks, 'none')}")
    return [*lines, *task.notices]


def _observation_lines(observations: Observations, body: str) -> list[str]:
    lines = []
    for column, sources in observations.sources.items():
        part = observations.parts[column]
        is_picked = observations.pointer is not None and observations.pointer.part == column
        listed = _listed([f"{name} ({summary_of(space)})" for name, space in sources.items()])
        lines.append(f"  {listed}: {_form(part, is_picked)}, into {_layers(part, body, len(observations.parts) > 1)}")
        lines[-1] += ", for the critic alone" if part.privileged else ""
    for name, space in observations.left_out.items():
        cause = (
            "only a critic may see it, and none here does" if name in observations.hidden else "no network can take it"
        )
        lines.append(f"  {name} ({summary_of(space)}): left out, as {cause}")
    return lines


def _form(part: Part, is_picked: bool) -> str:
    size = f"{part.frame.shape[0]:,}"
    rows = "ordered" if part.ordered else "pooled"
    if is_picked:
        rows = "of which the action picks one"
    return {
        "vector": f"a vector of {size}",
        "image": f"an image of {list(part.frame.shape)}",
        "set": f"up to {size} rows, {rows}",
        "edges": f"up to {size} edges",
        "words": f"up to {size} words",
    }[part.kind]


def _layers(part: Part, body: str, among_others: bool) -> str:
    if is_user_body(body):
        return body
    if part.kind == "image" and (body != "mlp" or among_others):
        return "convolutions"
    layers = {"set": "one network for all rows", "edges": "message passing", "words": "an embedding"}
    return layers.get(part.kind, "dense layers")


def _heads(actions: Actions) -> str:
    heads = []
    for name, part in actions.parts.items():
        if isinstance(part, Choices):
            heads.append(f"{name} chooses among {_listed([str(size) for size in part.sizes])}")
        else:
            heads.append(f"{name} is continuous, of size {part.width}")
    joined = "" if actions.joined is None else f". They are joined into one choice among {actions.count:,}"
    return "; ".join(heads) + joined


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more


def _limits(run: Settings) -> str:
    limits = [
        f"stop.{name} = {round(value, 3):,.10g}"
        for name in ("minutes", "steps", "updates")
        if (value := getattr(run.stop, name))
    ]
    if math.isfinite(run.stop.score):
        limits.append(f"stop.score = {run.stop.score:g}")
    return (
        f"The run ends at {' or '.join(limits)}" if limits else "The run has no limit, and goes on until it is stopped"
    )
