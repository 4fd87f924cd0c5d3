"""Says in a few lines what a launch understood: each task's observation, actions and masks, and what ends the run."""

import math

from actors.environments.masks import SOURCE_NAMES
from actors.environments.spaces.actions import Actions, Choices
from actors.environments.spaces.observations import Observations
from actors.environments.spaces.records import summary_of
from actors.environments.trial import adapters
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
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
    lines = [f"{task.name}: observations of {task.frame.dtype} {list(task.frame.shape)}, {count}"]
    if task.spaces is None:
        return lines
    observations, actions = adapters(algorithm.run.env, task.spaces)
    lines += _observation_lines(observations, str(algorithm.run.algorithm.get("body", "")))
    lines.append(f"  Action heads: {_heads(actions)}")
    if actions.mask_size and not task.has_states:
        lines.append(f"  Action masks: {SOURCE_NAMES.get(task.spaces.reading.masks, 'none')}")
    return [*lines, *task.notices]


def _observation_lines(observations: Observations, body: str) -> list[str]:
    lines = []
    for column, encoder in observations.encoders.items():
        is_image = len(encoder.frame.shape) == 3
        if is_user_body(body):
            layers = body
        elif is_image and (body != "mlp" or len(observations.encoders) > 1):
            layers = "convolutions"
        else:
            layers = "dense layers"
        parts = _listed([f"{name} ({summary_of(space)})" for name, space in observations.sources[column].items()])
        form = f"an image of {list(encoder.frame.shape)}" if is_image else f"a vector of {encoder.frame.shape[0]:,}"
        lines.append(f"  {parts}: {form}, into {layers}")
    for name, space in observations.left_out.items():
        lines.append(f"  {name} ({summary_of(space)}): left out, as no network can take it")
    return lines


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
        f"stop.{name} = {value:,.10g}" for name in ("minutes", "steps", "updates") if (value := getattr(run.stop, name))
    ]
    if math.isfinite(run.stop.score):
        limits.append(f"stop.score = {run.stop.score:g}")
    return (
        f"The run ends at {' or '.join(limits)}" if limits else "The run has no limit, and goes on until it is stopped"
    )
