"""From settings to the algorithm object that every role is given."""

import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from actors.environments.factory import describe
from learner.multitask.experiment import ManyTasks
from protocol.algorithm import Algorithm
from protocol.errors import unknown
from protocol.settings import Section, Settings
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


def build_algorithm(settings: Settings, like: Algorithm[Section] | None = None) -> Algorithm[Section]:
    """Its `run` has every setting resolved, the algorithm's own too. Environments of `like` are not tried again."""
    given = dict(settings.algorithm)
    name = str(given.pop("name", "dqn"))
    if ":" in f"{list(settings.algorithm.values())}{settings.env.id}" and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for the user's modules; last, so that they hide none of ours
    kind = _find(name)
    own = convert(given, kind.settings_type, "algorithm")
    resolved = replace(settings, algorithm={"name": name, **msgspec.to_builtins(own)})
    tried = [(part.run.env, part.task) for part in like.parts().values()] if like else []
    algorithms = {}
    for env in settings.env.each():
        task = next((task for other, task in tried if other == env), None) or describe(env)
        algorithms[env.name] = kind(own, replace(resolved, env=env), task)
    return ManyTasks(resolved, algorithms) if len(algorithms) > 1 else algorithms.popitem()[1]


def _find(name: str) -> type[Algorithm[Any]]:
    if ":" not in (path := ALGORITHMS.get(name, name)):
        raise unknown("algorithm", name, ALGORITHMS)
    return find_class(path, Algorithm, "algorithm")  # type: ignore[type-abstract]
