"""Builds the experiment, one algorithm for each task, that every role is given."""

import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from actors.environments.factory import describe
from learner.multitask.experiment import MultitaskExperiment
from protocol.algorithm import Algorithm
from protocol.errors import unknown
from protocol.experiment import Experiment
from protocol.settings import Settings
from repertory._launch.config import convert
from repertory._launch.plugins import find_class

ALGORITHMS = {
    "dqn": "repertory.algorithms.dqn:DQN",
    "alphazero": "repertory.algorithms.alphazero:AlphaZero",
    "mpv": "repertory.algorithms.mpv:MPV",
    "muzero": "repertory.algorithms.muzero:MuZero",
    "impala": "repertory.algorithms.impala:Impala",
    "magic": "repertory.algorithms.magic:Magic",
}


def build_experiment(settings: Settings, like: Experiment | None = None) -> Experiment:
    """Build the algorithm for each environment. The result's `run` has all defaults filled in, the algorithm's too.

    Learning an environment's spaces means starting it, so those that the experiment `like` already knows are reused.
    """
    given = dict(settings.algorithm)
    name = str(given.pop("name", "dqn"))
    names_a_module = any(":" in str(value) for value in (*settings.algorithm.values(), settings.env.id))
    if names_a_module and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for the user's modules; last, so that they hide none of ours
    algorithm_class = _find_algorithm(name)
    algorithm_settings = convert(given, algorithm_class.settings_type, "algorithm")
    resolved = replace(settings, algorithm={"name": name, **msgspec.to_builtins(algorithm_settings)})
    known_tasks = [(algorithm.run.env, algorithm.task) for algorithm in like.algorithms.values()] if like else []
    algorithms = {}
    for env in settings.env.each():
        task = next((task for other, task in known_tasks if other == env), None) or describe(env)
        algorithms[env.name] = algorithm_class(algorithm_settings, replace(resolved, env=env), task)
    return MultitaskExperiment(resolved, algorithms) if len(algorithms) > 1 else Experiment(resolved, algorithms)


def _find_algorithm(name: str) -> type[Algorithm[Any]]:
    """`name` is a built-in algorithm's name, or `module:Class`."""
    path = ALGORITHMS.get(name, name)
    if ":" not in path:
        raise unknown("algorithm", name, ALGORITHMS)
    return find_class(path, Algorithm, "algorithm")  # type: ignore[type-abstract]
