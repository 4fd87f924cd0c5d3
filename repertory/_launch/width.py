"""Sizes a new run to the width of a batched simulator: the number of copies that it steps at once."""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from actors.environments.simulators import WIDTH, is_batched, preferred_width, takes_width
from actors.reservation import group_sizes
from protocol.errors import InputError
from protocol.interfaces.experiment import Experiment
from protocol.settings import Settings
from repertory._launch.plugins import allow_users_modules

DEFAULT_WIDTH = 64  # for a simulator that suggests none
MIN_UNROLL_STEPS = 16
MIN_CHUNK_STEPS = 8
MOST_UPDATES_PER_STEP = 8  # from replay, for one step of all copies
LEAST_STEPS_IN_REPLAY = 256  # of each copy


def with_width(settings: Settings, given: Collection[str]) -> Settings:
    """`settings` with the width to ask of each batched simulator among its arguments, so that all its users agree.

    `given` has the dotted keys that the user gave.
    """
    allow_users_modules(settings.env.id)
    batched = []
    with suppress(ImportError, FileNotFoundError):  # the trial reports these
        batched = [env for env in settings.env.each() if is_batched(env) and takes_width(env)]
    preferred = [width for env in batched if (width := preferred_width(env))]
    width = max(preferred, default=max(DEFAULT_WIDTH, settings.actors.environments))
    if "actors.environments" in given:
        width = settings.actors.environments
    env = settings.env
    for name in [one.name for one in batched if WIDTH not in one.kwargs]:
        if len(env.each()) == 1:
            env = replace(env, kwargs=env.kwargs | {WIDTH: width})
        else:
            env = replace(env, task_kwargs=env.task_kwargs | {name: env.task_kwargs.get(name, {}) | {WIDTH: width}})
    return replace(settings, env=env)


def width_of(experiment: Experiment) -> int:
    """The width that the trial found, or 0 if no environment is a batched simulator."""
    return max(task.spaces.width if task.spaces else 0 for task in experiment.tasks)


def sizes_for_width(experiment: Experiment, given: Collection[str]) -> dict[str, Any]:
    """The settings to change, by dotted key, for a run whose own are meant for fewer copies.

    One actor has them all. Unrolls get shorter before a batch gets larger, and the budget grows with the batch.
    """
    run, width = experiment.run, width_of(experiment)
    algorithm = next(iter(experiment.algorithms.values()))
    cut, tables = algorithm.cut, algorithm.tables().values()
    actors = run.actors.count if "actors.count" in given else min(run.actors.count, 1)
    copies = width * max(actors, 1)
    growth = max(1, copies / (run.actors.environments * max(run.actors.count, 1)))
    values: dict[str, Any] = {"actors.count": actors, "actors.environments": width}
    if any(table.order == "queue" for table in tables):
        length = cut.length
        if "unroll_length" in run.algorithm and "algorithm.unroll_length" not in given:
            length = values["algorithm.unroll_length"] = max(min(length, MIN_UNROLL_STEPS), int(length / growth))
        unrolls = copies if algorithm.max_lag is not None else round(run.learner.batch_size * growth)
        unrolls = max(unrolls, width * (run.learner.batch_size // width))
        values["learner.batch_size"] = math.ceil(unrolls / run.learner.count) * run.learner.count
        values["replay.capacity"] = max(run.replay.capacity, 2 * unrolls)
        budget = math.sqrt(max(1, unrolls * length / (run.learner.batch_size * cut.length)))
    else:
        steps_per_item = cut.length if cut.unroll else 1
        if "chunk_length" in run.algorithm and not cut.unroll:
            values["algorithm.chunk_length"] = max(min(cut.length, MIN_CHUNK_STEPS), int(cut.length / growth))
        updates = run.replay.samples_per_insert * copies / steps_per_item / run.learner.batch_size
        budget = max(1, updates / MOST_UPDATES_PER_STEP)
        values["replay.samples_per_insert"] = run.replay.samples_per_insert / budget
        values["replay.capacity"] = max(run.replay.capacity, LEAST_STEPS_IN_REPLAY * copies // steps_per_item)
    values["stop.steps"] = round(run.stop.steps * budget)
    return {key: value for key, value in values.items() if key not in given and value != _value(run, key)}


def _value(run: Settings, key: str) -> Any:
    name, _, field = key.partition(".")
    section = getattr(run, name)
    return section[field] if isinstance(section, dict) else getattr(section, field)


def check_width(experiment: Experiment) -> None:
    """Refuse sizes for which an actor would have to divide a batched simulator."""
    run = experiment.run
    for algorithm in experiment.algorithms.values():
        name, width = algorithm.task.name, algorithm.task.spaces.width if algorithm.task.spaces else 0
        if width and width != run.actors.environments:
            raise InputError(
                f"environment {name!r} has {width:,} copies, and actors.environments is {run.actors.environments:,}. "
                f"Set that to {width}"
            )
        if width and len(group_sizes(algorithm)) > 1:
            raise InputError(
                f"environment {name!r} steps its {width:,} copies together, and learner.batch_size counts an unroll "
                f"of each. Make it a multiple of {width}, not {run.learner.batch_size}"
            )
