"""From settings to the experiment that every role is given."""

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
    """Its `run` has every setting resolved, the algorithm's own too. Environments of `like` are not tried again."""
    given = dict(settings.algorithm)
    name = str(given.pop("name", "dqn"))
    if ":" in f"{list(settings.algorithm.values())}{settings.env.id}" and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for the user's modules; last, so that they hide none of ours
    kind = _find(name)
    own = convert(given, kind.settings_type, "algorithm")
    resolved = replace(settings, algorithm={"name": name, **msgspec.to_builtins(own)})
    tried = [(algorithm.run.env, algorithm.task) for algorithm in like.algorithms.values()] if like else []
    algorithms = {}
    for env in settings.env.each():
        task = next((task for other, task in tried if other == env), None) or describe(env)
        algorithms[env.name] = kind(own, replace(resolved, env=env), task)
    return MultitaskExperiment(resolved, algorithms) if len(algorithms) > 1 else Experiment(resolved, algorithms)


def _find(name: str) -> type[Algorithm[Any]]:
    if ":" not in (path := ALGORITHMS.get(name, name)):
        raise unknown("algorithm", name, ALGORITHMS)
    return find_class(path, Algorithm, "algorithm")  # type: ignore[type-abstract]
