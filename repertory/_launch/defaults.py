"""What a new run gets where its user has said nothing: an algorithm, its settings, and a number of actors.

A general preset is one that names no environment. A resumed run uses none of this, as its config.toml is complete.
"""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from actors.environments.builtin import outside
from actors.environments.instances import is_scarce
from actors.environments.multi_agent.cooperation import shares_rewards
from actors.environments.multi_agent.making import needs_self_play
from actors.environments.registry import find_game
from deploy.roles import rate_limited
from protocol.errors import InputError
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.process.global_random import keeping_global_generators
from protocol.settings import Settings
from repertory._launch.build import build_experiment
from repertory._launch.config import read_settings, settings_by_origin
from repertory._launch.first_look import Looks, with_frame_stack
from repertory._launch.instances import fitted_to_instances, with_evaluations_in_turn
from repertory._launch.plugins import allow_users_modules, find_algorithm
from repertory._launch.warm_start import inheriting
from repertory._launch.width import with_width

Source = str | Path | Mapping[str, Any]

BUDGETS = ("stop.minutes", "stop.steps", "stop.updates")


def choose_preset(source: Source, changes: Mapping[str, Any], looks: Looks | None = None) -> str:
    """The general preset for a run that names its environment, and no algorithm."""
    given = settings_by_origin(source, changes)[1]
    if given.get("replay.dataset"):
        return "iql"
    if not (source or "env.id" in given):
        raise InputError("name an environment with --env, or a preset or a config file. `repertory presets` lists them")
    environments = read_settings({}, {key: value for key, value in given.items() if key.startswith("env")}).env
    allow_users_modules(environments.id)
    if needs_self_play(environments.each()[0]):
        allow_users_modules(environments.wrappers)
        with suppress(Exception), keeping_global_generators():  # the launch reports why it cannot be played
            if not foreign_settings(find_algorithm("mappo"), given) and shares_rewards(environments.each()[0]):
                return "mappo"
        return "ppo-self-play"
    if find_game(environments.each()[0]):
        return "alphazero"
    allow_users_modules(environments.wrappers)
    looks = Looks() if looks is None else looks
    preset, *others = {looks.at(env).goal_preset for env in environments.each()}
    if preset and not others and not foreign_settings(find_algorithm(preset), given):
        return preset
    return "ppo"


def read_new_settings(source: Source | None, changes: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """Read the settings of a new run, as `read_settings` does. Also returns lines for the log."""
    notices = []
    source = {} if source is None else source
    preset, given = settings_by_origin(source, changes)
    unset: dict[str, Any] = {}
    looks = Looks()
    if "algorithm.name" not in preset | given:
        unset["algorithm.name"] = settings_by_origin(choose_preset(source, changes, looks), {})[0]["algorithm.name"]
    if "stop.score" in preset and "stop.score" not in given:
        same_environment = given.get("env.id", preset["env.id"]) in (preset["env.id"], [preset["env.id"]])
        if not same_environment:
            unset["stop.score"] = math.inf
            notices.append(f"The preset's stop.score is for {preset['env.id']}, so it does not apply to this run")
    if given.get("replay.dataset") and "env.id" not in preset | given:
        from repertory._launch.dataset import without_environment  # only a run that has a data set imports Minari

        unset |= without_environment(str(given["replay.dataset"]))
    ids = (preset | given | unset).get("env.id")
    if outside.ID in (ids if isinstance(ids, list) else [ids]) and "actors.count" not in given:
        unset["actors.count"] = 0  # only outside actors can play it
    if "learner.batch_size" in given and "learner.max_batch_growth" not in given:
        unset["learner.max_batch_growth"] = 1
    settings = read_settings(source, unset | dict(changes))
    algorithm_name = settings.algorithm["name"]
    foreign = foreign_settings(find_algorithm(algorithm_name), preset.keys() - given.keys())
    if "algorithm.name" in given and foreign:
        kept = {name: value for name, value in settings.algorithm.items() if name not in foreign}
        settings = replace(settings, algorithm=kept)
        notices.append(f"These settings of the preset do not apply to {algorithm_name}: {', '.join(foreign)}")
    settings, inherited = inheriting(settings, given)
    settings = with_evaluations_in_turn(fitted_to_instances(with_width(settings, given), given), given)
    return with_frame_stack(settings, given, looks), notices + inherited


def toml_value(value: Any) -> str:
    """A number, a text, a list of them or a schedule, on one line."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {json.dumps(item)}" for name, item in value.items()) + " }"
    return "inf" if value == math.inf else json.dumps(value)


def foreign_settings(algorithm_class: type[Algorithm[Any]], keys: Iterable[str]) -> list[str]:
    """The names of the `algorithm` settings among these dotted keys that this algorithm does not have."""
    names = {key.removeprefix("algorithm.") for key in keys if key.startswith("algorithm.")}
    return sorted(names - {"name", *algorithm_class.settings_type.__struct_encode_fields__})


def using_all_cores(experiment: Experiment, source: Source | None, changes: Mapping[str, Any]) -> Experiment:
    """Let a run that names no number of actors add them while they are the bottleneck, up to one for each core.

    Not without a rate limiter, where more actors would spend the budget of steps on fewer updates.
    """
    preset, given = settings_by_origin(source or {}, changes)
    named = {"actors.count", "actors.auto_max"}.intersection(preset | given)
    scarce = any(map(is_scarce, experiment.run.env.each()))
    if named or scarce or not (experiment.run.actors.count and rate_limited(experiment)):
        return experiment
    return build_experiment(with_values(experiment.run, {"actors.auto_max": "cores"}), like=experiment)


def with_count_fixed(settings: Settings, changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes`, in which a number of actors also ends what `using_all_cores` began for these settings."""
    ends = settings.actors.auto_max == "cores" and "actors.count" in changes
    return {"actors.auto_max": 0, **changes} if ends else dict(changes)


def with_values(settings: Settings, values: Mapping[str, object]) -> Settings:
    """`settings`, with these values under keys of the form `section.name`."""
    for key, value in values.items():
        section_name, _, name = key.partition(".")
        section = getattr(settings, section_name)
        if isinstance(section, dict):
            section = section | {name: to_builtins(value)}
        else:
            section = replace(section, **{name: value})
        settings = replace(settings, **{section_name: section})
    return settings
