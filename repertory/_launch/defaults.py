"""What a new run gets where its user has said nothing: a preset, its algorithm's defaults, and sizes that suit it.

A general preset is one that names no environment. A resumed run uses none of this, as its config.toml is complete.
"""

import math
import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from actors.environments.factory import find_game, make_environments
from actors.environments.multi_agent.making import needs_self_play
from actors.environments.multi_agent.seats import Seats
from protocol.algorithm import Algorithm
from protocol.errors import InputError
from protocol.experiment import Experiment
from protocol.multi_agent import MultiAgent
from protocol.settings import Section, Settings
from repertory._launch.build import allow_users_modules, build_experiment, find_algorithm
from repertory._launch.config import read_settings, settings_by_origin
from repertory._launch.frame_stack import with_frame_stack

Source = str | Path | Mapping[str, Any]

BUDGETS = ("stop.minutes", "stop.steps", "stop.updates")
# A general preset is made smaller until actors can play the data for its first update in about this long.
FIRST_UPDATE_SECONDS = 10.0
MIN_ENVIRONMENTS = 2
MIN_CHUNK_STEPS = 16
TIMED_STEPS = 20


def choose_preset(changes: Mapping[str, Any]) -> str:
    """The preset for a run that names only its environment."""
    if "env.id" not in settings_by_origin({}, changes)[1]:
        raise InputError("name an environment with --env, or a preset or a config file. `repertory presets` lists them")
    environments = read_settings({}, {key: value for key, value in changes.items() if key.startswith("env")}).env
    allow_users_modules(environments.id)
    if needs_self_play(environments.each()[0]):
        return "ppo-self-play"
    return "alphazero" if find_game(environments.each()[0]) else "ppo"


def read_new_settings(source: Source | None, changes: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """Read the settings of a new run, as `read_settings` does. Also returns lines for the log."""
    notices = []
    if source is None:
        source = choose_preset(changes)
        notices.append(f"No preset was named, so this run uses `{source}`. `repertory presets {source}` prints it")
    preset, given = settings_by_origin(source, changes)
    algorithm_name = str((preset | given).get("algorithm.name", "dqn"))
    allow_users_modules(algorithm_name)
    algorithm_class = find_algorithm(algorithm_name)
    unset = {key: value for key, value in algorithm_class.defaults.items() if key not in preset | given}
    if "env.id" not in preset:
        if any(given.get(key) for key in BUDGETS):
            unset |= {key: 0 for key in BUDGETS if key in preset and key not in given}
    else:
        same_environment = given.get("env.id", preset["env.id"]) in (preset["env.id"], [preset["env.id"]])
        if not same_environment and "stop.score" in preset and "stop.score" not in given:
            unset["stop.score"] = math.inf
            notices.append(f"The preset's stop.score is for {preset['env.id']}, so it does not apply to this run")
    settings = read_settings(source, unset | dict(changes))
    if "algorithm.name" in given and (foreign := _foreign_settings(algorithm_class, preset.keys() - given.keys())):
        kept = {name: value for name, value in settings.algorithm.items() if name not in foreign}
        settings = replace(settings, algorithm=kept)
        notices.append(f"These settings of the preset do not apply to {algorithm_name}: {', '.join(foreign)}")
    return with_frame_stack(settings, given), notices


def _foreign_settings(algorithm_class: type[Algorithm[Any]], keys: Iterable[str]) -> list[str]:
    """The names of the `algorithm` settings among these dotted keys that this algorithm does not have."""
    names = {key.removeprefix("algorithm.") for key in keys if key.startswith("algorithm.")}
    return sorted(names - {"name", *algorithm_class.settings_type.__struct_encode_fields__})


def sized_for_speed(
    experiment: Experiment, source: Source | None, changes: Mapping[str, Any]
) -> tuple[Experiment, list[str]]:
    """Give a slow environment fewer copies and shorter chunks than a general preset has. Also returns log lines.

    Settings that the user gave stay as they are.
    """
    preset, given = settings_by_origin(choose_preset(changes) if source is None else source, changes)
    if not preset or "env.id" in preset or experiment.run.offline or any(task.outside for task in experiment.tasks):
        return experiment, []
    seconds = _step_seconds(experiment)
    smaller: dict[str, int] = {}
    while _steps_before_first_update(experiment) * seconds > FIRST_UPDATE_SECONDS:
        halved = _halved(experiment, given)
        if not halved:
            break
        smaller |= halved
        experiment = build_experiment(with_values(experiment.run, halved), like=experiment)
    if not smaller:
        return experiment, []
    values = ", ".join(f"{key} = {value:,}" for key, value in smaller.items())
    return experiment, [f"A step of the environment takes {1000 * seconds:.3g} ms, so this run uses {values}"]


def _step_seconds(experiment: Experiment) -> float:
    """The median time of a random step of one copy, summed over the tasks."""
    total = 0.0
    for algorithm in experiment.algorithms.values():
        with closing(_random_play(algorithm)) as steps:
            next(steps)
            durations: list[float] = []
            while len(durations) < TIMED_STEPS and (len(durations) < 3 or sum(durations) < 1):
                began = time.perf_counter()
                next(steps)
                durations.append(time.perf_counter() - began)
        total += float(np.median(durations))
    return total


def _random_play(algorithm: Algorithm[Section]) -> Generator[None, None, None]:
    """Start one copy of the environment, and then take a random step each time that this is resumed."""
    seed, random = np.random.SeedSequence(0), np.random.default_rng(0)
    if isinstance(algorithm, MultiAgent):
        with closing(Seats(algorithm.run.env, algorithm.tasks, 1)) as seats:
            seats.reset(seed)
            while True:
                yield
                seats.choose_randomly(random)
                seats.step()
    with closing(make_environments(algorithm.run, algorithm.task, 1)) as environments:
        environments.reset(seed)
        while True:
            yield
            environments.step(environments.random_actions(random))


def _steps_before_first_update(experiment: Experiment) -> float:
    """The steps that each actor plays before the learner has its first batch."""
    run = experiment.run
    cut = next(iter(experiment.algorithms.values())).cut
    needed = run.learner.batch_size * cut.length if cut.unroll else run.replay.min_size
    return max(needed / max(1, run.actors.count), run.actors.environments * cut.length)


def _halved(experiment: Experiment, given: Mapping[str, Any]) -> dict[str, int]:
    """The next smaller sizes: fewer copies first, and then shorter chunks. Empty if nothing can shrink."""
    run = experiment.run
    cut = next(iter(experiment.algorithms.values())).cut
    halved = {}
    if "actors.environments" not in given and run.actors.environments > MIN_ENVIRONMENTS:
        halved["actors.environments"] = run.actors.environments // 2
        # A batch of unrolls shrinks with the copies, so that each copy still plays as many of them.
        if cut.unroll and run.learner.batch_size % (2 * run.learner.count) == 0:
            halved["learner.batch_size"] = run.learner.batch_size // 2
    else:
        for name in ("unroll_length", "chunk_length"):
            if run.algorithm.get(name, 0) >= 2 * MIN_CHUNK_STEPS:
                halved[f"algorithm.{name}"] = run.algorithm[name] // 2
    if not cut.unroll and run.replay.min_size >= 2 * run.learner.batch_size:
        halved["replay.min_size"] = run.replay.min_size // 2
    return {key: value for key, value in halved.items() if key not in given}


def with_values(settings: Settings, values: Mapping[str, int]) -> Settings:
    """`settings`, with these values under keys of the form `section.name`."""
    for key, value in values.items():
        section_name, _, name = key.partition(".")
        section = getattr(settings, section_name)
        section = section | {name: value} if isinstance(section, dict) else replace(section, **{name: value})
        settings = replace(settings, **{section_name: section})
    return settings
